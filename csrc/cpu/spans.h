// Cuts matrices into pieces small enough to hold as fp32 on the stack, and shares them out.
#pragma once

#include <algorithm>

#include "cpu/parallel.h"
#include "formats/matrix.h"

namespace mxmm::cpu {

constexpr int64_t kElementsWorthAThread = 1 << 15;

struct Span {
  int64_t batch;
  int64_t row;
  int64_t column;
  int rows;
  int columns;
};

// Calls `body` with each span of at most Rows x Columns elements.
template <int Rows, int Columns, typename Body>
void for_each_span(const Matrix& matrix, const Threads& threads, const Body& body) {
  const auto down = ceil_div<int64_t>(matrix.rows, Rows);
  const auto across = ceil_div<int64_t>(matrix.columns, Columns);
  const int64_t span_elements =
      std::clamp<int64_t>(matrix.rows, 1, Rows) * std::clamp<int64_t>(matrix.columns, 1, Columns);
  threads.run(matrix.batches * down * across, kElementsWorthAThread / span_elements,
              [&](int64_t begin, int64_t end) {
                for (int64_t index = begin; index < end; ++index) {
                  const int64_t row = index / across % down * Rows;
                  const int64_t column = index % across * Columns;
                  body(Span{index / across / down, row, column,
                            static_cast<int>(std::min<int64_t>(Rows, matrix.rows - row)),
                            static_cast<int>(std::min<int64_t>(Columns, matrix.columns - column))});
                }
              });
}

}  // namespace mxmm::cpu
