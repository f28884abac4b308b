// The product op's way into the CPU back end.
#pragma once

#include "plan/params.h"

namespace mxmm::ops {

// The name of the instruction set in use. The first call warns if a wider one failed its check.
const char* announced_instruction_set();

void multiply_on_cpu(const LinearParams& params, bool invariant);

}  // namespace mxmm::ops
