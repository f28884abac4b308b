#include "cpu/dequantize.h"

#include <algorithm>
#include <array>

#include "cpu/spans.h"

namespace mxmm::cpu {
namespace {

constexpr int kSpanColumns = 1024;
using Values = std::array<float, kSpanColumns>;

// A narrow element type as a table of its values.
template <typename Element>
struct Table {
  static constexpr int kBits = Element::kBits;
  using Entries = std::array<float, 1 << kBits>;

  static Entries tabulate() noexcept {
    Entries values{};
    for (uint32_t code = 0; code < values.size(); ++code) values[code] = Element::decode(code);
    return values;
  }
  static inline const Entries kValues = tabulate();

  static float decode(uint32_t code) { return kValues[code]; }
};

template <typename F>
void read(const Matrix& in, const Span& span, Values& values) {
  using Element = typename F::Element;
  using Codec = std::conditional_t<F::kDense, Element, Table<Element>>;
  // A run shares a scale. One that is unrolled whole finds codes within bytes by constant shifts.
  constexpr int kRun = Element::kBits < 8 ? 16 : F::kHasScales ? F::kBlock : kSpanColumns;
  const int64_t stride = in.codes.column_stride;
  for (int start = 0; start < span.columns; start += kRun) {
    const int count = kInfo<F>.k_multiple() > 1 ? kRun : std::min(kRun, span.columns - start);
    const int64_t column = span.column + start;
    const uint8_t* codes =
        in.codes.row(span.batch, span.row) + column * std::min(Element::kBits, 8) / 8 * stride;
    const float scale = block_scale<F>(in, span.batch, span.row, column);
#pragma GCC unroll 16
    for (int i = 0; i < count; ++i) values[start + i] = load<Codec>(codes, stride, i) * scale;
  }
}

template <typename Type>
void write(const Values& values, float global, const Span& span, const Matrix& out) {
  auto* row = reinterpret_cast<Storage<Type::kBits>*>(out.codes.row(span.batch, span.row));
  const int count = span.columns;
  for (int i = 0; i < count; ++i) row[span.column + i] = Type::encode(values[i] * global);
}

}  // namespace

void dequantize(const Matrix& in, const Matrix& out, const Threads& threads) {
  for_each_span<1, kSpanColumns>(in, threads, [&](const Span& span) {
    Values values;
    visit(in.format, [&](auto traits) { read<decltype(traits)>(in, span, values); });
    visit(out.format, [&](auto traits) {
      using F = decltype(traits);
      if constexpr (F::kDense) {
        write<typename F::Element>(values, in.global(span.batch, span.row), span, out);
      }
    });
  });
}

}  // namespace mxmm::cpu
