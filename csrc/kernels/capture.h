#pragma once

#include "kernels/runtime.h"

namespace mxmm::cuda {

// Whether the queue's work goes into a CUDA graph, or may.
bool is_capturing(const Queue& queue);

}  // namespace mxmm::cuda
