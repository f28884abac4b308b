#include "ops/slices.h"

#include <algorithm>

namespace mxmm::ops {
namespace {

void advance(View& view, int64_t View::* stride, int64_t steps) {
  if (view.data != nullptr) view.data += view.*stride * steps;
}

void keep_batches(Matrix& matrix, int64_t first, int64_t count) {
  for (View* view : {&matrix.codes, &matrix.scales, &matrix.global_scale}) {
    advance(*view, &View::batch_stride, first);
  }
  matrix.batches = count;
}

void keep_rows(Matrix& matrix, int64_t first, int64_t count) {
  advance(matrix.codes, &View::row_stride, first);
  advance(matrix.scales, &View::row_stride, first / info(matrix.format).block_rows);
  advance(matrix.global_scale, &View::row_stride, first);
  matrix.rows = count;
}

void keep_columns(Matrix& matrix, int64_t first, int64_t count) {
  const FormatInfo& format = info(matrix.format);
  advance(matrix.codes, &View::column_stride, first * std::min(format.code_bits, 8) / 8);
  advance(matrix.scales, &View::column_stride, first / format.block);
  matrix.columns = count;
}

}  // namespace

LinearParams with_batches(LinearParams params, int64_t first, int64_t count) {
  count = std::min(count, params.w.batches - first);
  for (Matrix* matrix : {&params.x, &params.w, &params.c, &params.out}) {
    keep_batches(*matrix, first, count);
  }
  return params;
}

LinearParams with_tokens(LinearParams params, int64_t first, int64_t count) {
  count = std::min(count, params.x.rows - first);
  for (Matrix* matrix : {&params.x, &params.c, &params.out}) keep_rows(*matrix, first, count);
  return params;
}

LinearParams with_outputs(LinearParams params, int64_t first, int64_t count) {
  count = std::min(count, params.n() - first);
  (params.transposed ? keep_columns : keep_rows)(params.w, first, count);
  for (Matrix* matrix : {&params.bias, &params.c, &params.out}) keep_columns(*matrix, first, count);
  return params;
}

}  // namespace mxmm::ops
