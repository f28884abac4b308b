// The planner: a pure function of the problem and the device.
#pragma once

#include <vector>

#include "plan/plan.h"

namespace mxmm {

// The plan expected to be fastest. It can always run. The problem must have outputs.
Plan choose(const Problem& problem, const Device& device);

// A plan for each kernel variant that can run the problem, for tests.
std::vector<Plan> every_plan(const Problem& problem, const Device& device);

}  // namespace mxmm
