#include "cpu/linear.h"

#include <vector>

namespace mxmm::cpu {

void linear(const LinearParams& params, const Threads& threads) {
  const Matrix& x = params.x;
  const Matrix& w = params.w;
  const auto value = [](const Matrix& matrix, int64_t batch, int64_t row, int64_t column) {
    return visit(matrix.format,
                 [&](auto f) { return scaled_code<decltype(f)>(matrix, batch, row, column); });
  };
  threads.run(w.batches * w.rows, 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t batch = index / w.rows;
      const int64_t n = index % w.rows;
      for (int64_t m = 0; m < x.rows; ++m) {
        float sum = 0;
        for (int64_t k = 0; k < x.columns; ++k)
          sum += value(x, batch, m, k) * value(w, batch, n, k);
        sum = sum * w.global(batch, n) * x.global(batch, m);
        if (params.bias.codes.data) sum += value(params.bias, 0, 0, n);
        visit(params.out.format, [&](auto f) {
          using Element = typename decltype(f)::Element;
          reinterpret_cast<Storage<Element::kBits>*>(params.out.codes.row(batch, m))[n] =
              Element::encode(sum);
        });
      }
    }
  });
}

}  // namespace mxmm::cpu
