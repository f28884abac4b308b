#pragma once

#include "cpu/parallel.h"
#include "plan/params.h"

namespace mxmm::cpu {

// Takes any pair of formats and any strides.
void linear(const LinearParams& params, const Threads& threads);

}  // namespace mxmm::cpu
