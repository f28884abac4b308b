// The kernels that prepare a dense x, of any strides and alignment, for a matmul kernel. Both may
// start before their predecessor ends if `overlap` is set, and let their successor start early.
#pragma once

#include "formats/matrix.h"
#include "kernels/runtime.h"
#include "plan/geometry.h"

namespace mxmm::cuda {

// Quantises to fp8 with a global scale for each row, to the bytes that global_scale and quantize
// would give. Rows of `out` are row_bytes(layout, columns) long, and padded with zeros.
void quantize_rows(const Queue& queue, const Matrix& x, const Matrix& out, RowLayout layout,
                   bool overlap);

// Writes x, each column times its fp32 scale if there are any, as [batches][planes][rows] rows that
// are padded with zeros to whole chunks. `out` views the first plane of each batch. One plane is a
// rounding to bf16 or fp16; two are bf16, and their sum keeps 16 bits, which is all of an fp16.
// The scale of column k is at column_scales.row(batch, k).
void write_planes(const Queue& queue, const Matrix& x, const View& column_scales, const Matrix& out,
                  int planes, bool overlap);

}  // namespace mxmm::cuda
