#pragma once

#include "cpu/parallel.h"
#include "formats/matrix.h"

namespace mxmm::cpu {

// Writes (code x block scale) x global scale, computed in fp32, to the dense, contiguous `out`.
void dequantize(const Matrix& in, const Matrix& out, const Threads& threads);

}  // namespace mxmm::cpu
