// The product op's way into the CPU back end.
#pragma once

#include "ops/operand.h"
#include "ops/settings.h"
#include "plan/params.h"

namespace mxmm::ops {

// The name of the instruction set in use. The first call warns if a wider one failed its check.
const char* announced_instruction_set();

// The output must be dense. `like` is any tensor on the CPU.
void run_on_cpu(LinearParams params, const Tensor& like, Fp8Activations fp8, Invariance invariance);

}  // namespace mxmm::ops
