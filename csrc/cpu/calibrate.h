#pragma once

#include "cpu/parallel.h"
#include "formats/feedback.h"

namespace mxmm::cpu {

void round_panel(const Panel& panel, const Threads& threads);

}  // namespace mxmm::cpu
