#pragma once

#include "formats/matrix.h"
#include "kernels/runtime.h"

namespace mxmm::cuda {

// Writes (code x block scale) x global scale, computed in fp32, to the dense, contiguous `out`.
// `in` has any format and any strides. The kernel may start before its predecessor ends if
// `overlap` is set, and lets its successor start early.
void dequantize(const Queue& queue, const Matrix& in, const Matrix& out, bool overlap = false);

}  // namespace mxmm::cuda
