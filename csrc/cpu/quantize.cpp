#include "cpu/quantize.h"

#include <algorithm>
#include <array>
#include <mutex>

#include "cpu/spans.h"

namespace mxmm::cpu {
namespace {

constexpr int kSpanColumns = 1024;

// A piece of a row as contiguous fp32, so that the loops after it have one form, which vectorises.
template <int Columns>
class Values {
 public:
  static constexpr int64_t kStride = sizeof(float);

  void read(const Matrix& x, const Span& span, int row) {
    const int64_t stride = x.codes.column_stride;
    const uint8_t* source = x.codes.row(span.batch, span.row + row) + span.column * stride;
    visit(x.format, [&, count = span.columns](auto traits) {
      using Type = typename decltype(traits)::Element;
      if constexpr (decltype(traits)::kDense) {
        if (stride == Type::kBits / 8) {
          for (int i = 0; i < count; ++i) values_[i] = load<Type>(source, Type::kBits / 8, i);
        } else {
          for (int i = 0; i < count; ++i) values_[i] = load<Type>(source, stride, i);
        }
      }
    });
  }

  const uint8_t* at(int column) const { return reinterpret_cast<const uint8_t*>(&values_[column]); }

 private:
  std::array<float, Columns> values_;
};

template <typename F>
void quantize_as(const Matrix& x, const Matrix& out, Recipe recipe, const Threads& threads) {
  using Element = typename F::Element;
  constexpr int kColumns = F::kBlockRows > 1 ? F::kBlock : kSpanColumns;
  constexpr int kRun = F::kHasScales ? F::kBlock : kColumns;
  constexpr int64_t kStride = Values<kColumns>::kStride;
  for_each_span<F::kBlockRows, kColumns>(x, threads, [&](const Span& span) {
    std::array<Values<kColumns>, F::kBlockRows> values;
    std::array<float, F::kBlockRows> globals;
    const int rows = F::kBlockRows > 1 ? span.rows : 1;
    for (int row = 0; row < rows; ++row) {
      values[row].read(x, span, row);
      globals[row] = usable_global(out.global(span.batch, span.row + row));
    }
    for (int start = 0; start < span.columns; start += kRun) {
      const int count = kInfo<F>.k_multiple() > 1 ? kRun : std::min(kRun, span.columns - start);
      const int64_t column = span.column + start;
      auto divisors = globals;
      if constexpr (F::kHasScales) {
        float demand = 0;
        for (int row = 0; row < rows; ++row) {
          const float amax = amax_of<F32>(values[row].at(start), kStride, count);
          demand = larger_magnitude(demand, scale_demand<F>(amax, globals[row]));
        }
        const uint32_t scale = scale_code<F>(demand, recipe);
        store_scale<F>(out, span.batch, span.row, column / F::kBlock, scale);
        for (int row = 0; row < rows; ++row) divisors[row] = divisor_for<F>(scale, globals[row]);
      }
      for (int row = 0; row < rows; ++row) {
        uint8_t* codes = out.codes.row(span.batch, span.row + row) + column * Element::kBits / 8;
        encode_run<F32, Element>(values[row].at(start), kStride, count, divisors[row], codes);
      }
    }
  });
}

}  // namespace

void global_scale(const Matrix& x, float range, bool per_row, float* out, const Threads& threads) {
  constexpr int kRows = 16;  // of one span, so that threads seldom meet at the lock
  std::fill_n(out, x.batches * (per_row ? x.rows : 1), global_scale_for(0, range));
  std::mutex mutex;
  for_each_span<kRows, kSpanColumns>(x, threads, [&](const Span& span) {
    Values<kSpanColumns> values;
    std::array<float, kRows> amax;
    for (int row = 0; row < span.rows; ++row) {
      values.read(x, span, row);
      amax[row] = amax_of<F32, true>(values.at(0), values.kStride, span.columns);
    }
    const std::scoped_lock lock(mutex);
    for (int row = 0; row < span.rows; ++row) {
      float& global = out[per_row ? span.batch * x.rows + span.row + row : span.batch];
      global = std::max(global, global_scale_for(amax[row], range));
    }
  });
}

void quantize(const Matrix& x, const Matrix& out, Recipe recipe, const Threads& threads) {
  visit(out.format, [&](auto traits) {
    using F = decltype(traits);
    if constexpr (!F::kDense) quantize_as<F>(x, out, recipe, threads);
  });
}

}  // namespace mxmm::cpu
