// The Hopper kernels as the rest of the library sees them. They are built for sm_90a only.
#pragma once

#include "kernels/runtime.h"
#include "plan/fusion.h"
#include "plan/params.h"
#include "plan/plan.h"

namespace mxmm::hopper {

// Code under `if constexpr (kBuilt)` may call what a build without that target doesn't link.
#ifdef MXMM_WITH_HOPPER
constexpr bool kBuilt = true;
#else
constexpr bool kBuilt = false;
#endif

// Whether the driver has these kernels for the current device.
bool can_load();

void launch(const cuda::Queue& queue, LinearParams params, const Problem& problem, const Plan& plan,
            void* workspace, const Fusion& fusion);

}  // namespace mxmm::hopper
