#pragma once

#include "cpu/parallel.h"
#include "plan/params.h"

namespace mxmm::cpu {

// Takes any pair of formats and any strides, and groups of rows, and writes a dense output. The
// result does not depend on the number of threads, nor with `invariant` a row's on the other rows.
void linear(const LinearParams& params, const Threads& threads, bool invariant = false);

}  // namespace mxmm::cpu
