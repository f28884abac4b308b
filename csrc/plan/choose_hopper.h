#pragma once

#include <optional>
#include <vector>

#include "plan/plan.h"

namespace mxmm::hopper {

// The fastest plan for the Hopper kernel, if any can run.
std::optional<Plan> choose(const Problem& problem, const Device& device);

// Outlines for every instance and every way to deal tiles. Some may not be able to run.
std::vector<Plan> every_plan(const Problem& problem, const Device& device);

// Of the busiest SM, without what every plan pays alike.
double cycles(const Problem& problem, const Device& device, const Plan& plan);

}  // namespace mxmm::hopper
