// The kernels that prepare a dense x, of any strides and alignment, for a matmul kernel. Both may
// start before their predecessor ends if `overlap` is set, and let their successor start early.
#pragma once

#include <optional>

#include "formats/activation.h"
#include "formats/norm.h"
#include "formats/routes.h"
#include "kernels/runtime.h"
#include "plan/geometry.h"

namespace mxmm::cuda {

// What a layer's product takes as x: the rows of `from`, after at most one of these steps. The
// launch that quantises x can take the step, so that x is never written in 16 bits.
struct RowFeed {
  Matrix from;
  std::optional<Norm> norm = std::nullopt;
  std::optional<Activation> activation = std::nullopt;
  const int32_t* rows = nullptr;  // of each of its routes, as in SortedRoutes
  uint32_t top_k = 1;
};

// Whether quantize_rows can take this feed's step.
bool can_feed(const Device& device, const RowFeed& feed);

// Quantises to fp8 with a global scale for each row, to the bytes that global_scale and quantize
// would give. Rows of `out` are row_bytes(layout, columns) long, and padded with zeros.
// Given `largest`, the same launch fills it with the largest scale byte in each row of `w`.
// Given a `feed`, x only gives the shape.
void quantize_rows(const Queue& queue, const Matrix& x, const Matrix& out, RowLayout layout,
                   bool overlap, const Matrix& w = {}, uint8_t* largest = nullptr,
                   const RowFeed* feed = nullptr);

// Writes x, each column times its fp32 scale if there are any, as [batches][planes][rows] rows that
// are padded with zeros to whole chunks. `out` views the first plane of each batch. One plane is a
// rounding to bf16 or fp16; two are bf16, and their sum keeps 16 bits, which is all of an fp16.
// The scale of column k is at column_scales.row(batch, k).
void write_planes(const Queue& queue, const Matrix& x, const View& column_scales, const Matrix& out,
                  int planes, bool overlap);

}  // namespace mxmm::cuda
