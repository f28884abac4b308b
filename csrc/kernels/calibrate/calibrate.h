#pragma once

#include "formats/feedback.h"
#include "kernels/runtime.h"

namespace mxmm::cuda {

void round_panel(const Queue& queue, const Panel& panel);

}  // namespace mxmm::cuda
