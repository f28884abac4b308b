#include "cpu/layer.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/spans.h"

namespace mxmm::cpu {
namespace {

constexpr int kSpanColumns = 1024;

// Fills `out` with value(type, row, column).
template <typename Value>
void fill(const Matrix& out, const Threads& threads, const Value& value) {
  for_each_span<1, kSpanColumns>(out, threads, [&](const Span& span) {
    visit_dense(out.format, [&](auto type) {
      uint8_t* row = out.codes.row(0, span.row);
      for (int64_t column = span.column; column < span.column + span.columns; ++column) {
        store_dense<decltype(type)>(row, column, value(type, span.row, column));
      }
    });
  });
}

template <typename Type>
void norm_row(const Matrix& x, const Norm& norm, const Matrix& out, int64_t row) {
  const auto value = [&](int64_t column) {
    return load<Type>(x.codes.row(0, row), x.codes.column_stride, column);
  };
  double squares = 0;  // one long fp32 sum would lose more than a GPU's tree of them
  for (int64_t column = 0; column < x.columns; ++column) {
    const double term = value(column);
    squares += term * term;
  }
  // It has fp32's range, as on a GPU and in backward.
  const float mean = static_cast<float>(squares) / static_cast<float>(x.columns);
  const auto factor = static_cast<float>(1 / std::sqrt(double{mean} + norm.eps));
  for (int64_t column = 0; column < x.columns; ++column) {
    store_dense<Type>(out.codes.row(0, row), column,
                      value(column) * factor * norm.weight_at(column));
  }
}

void place(const Routes& routes, const SortedRoutes& out) {
  const auto bucket_of = [&](uint32_t route) {
    return routes.bucket(routes.id(routes.address(route / routes.top_k, route % routes.top_k)));
  };
  std::vector<int32_t> starts(routes.experts + 2);
  for (uint32_t route = 0; route < routes.count(); ++route) ++starts[bucket_of(route) + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::copy_n(starts.begin() + 1, routes.experts, out.offsets);
  for (uint32_t route = 0; route < routes.count(); ++route) {
    const uint32_t bucket = bucket_of(route);
    out.rows[route] = routes.marked(starts[bucket]++, bucket);
  }
}

}  // namespace

void sort_routes(const Routes& routes, const Matrix& x, const SortedRoutes& out,
                 const Threads& threads) {
  place(routes, out);
  Matrix by_route = x;
  by_route.rows = routes.count();
  for_each_span<1, kSpanColumns>(by_route, threads, [&](const Span& span) {
    visit_dense(x.format, [&](auto type) {
      using Bits = Storage<decltype(type)::kBits>;
      const int32_t row = out.rows[span.row];
      const uint8_t* from = x.codes.row(0, span.row / routes.top_k);
      auto* to = reinterpret_cast<Bits*>(out.x.row(0, row < 0 ? ~row : row));
      for (int64_t column = span.column; column < span.column + span.columns; ++column) {
        to[column] =
            row < 0 ? 0 : *reinterpret_cast<const Bits*>(from + column * x.codes.column_stride);
      }
    });
  });
}

void rms_norm(const Matrix& x, const Norm& norm, const Matrix& out, const Threads& threads) {
  if (x.columns == 0) return;
  threads.run(x.rows, kElementsWorthAThread / x.columns, [&](int64_t begin, int64_t end) {
    visit_dense(x.format, [&](auto type) {
      for (int64_t row = begin; row < end; ++row) norm_row<decltype(type)>(x, norm, out, row);
    });
  });
}

void activate(const Matrix& in, const Activation& activation, const Matrix& out,
              const Threads& threads) {
  fill(out, threads, [&](auto type, int64_t row, int64_t column) {
    return activation.at<decltype(type)>(in, row, column);
  });
}

void sum_routes(const RouteSum& sum, const Matrix& out, const Threads& threads) {
  fill(out, threads, [&](auto type, int64_t token, int64_t column) {
    return sum.at<decltype(type)>(token, column);
  });
}

}  // namespace mxmm::cpu
