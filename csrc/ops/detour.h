#pragma once

#include "ops/staging.h"
#include "plan/detour.h"

namespace mxmm::ops {

// The output must be dense.
void run_detour(const Site& site, LinearParams params, const Problem& problem,
                const Detour& detour);

}  // namespace mxmm::ops
