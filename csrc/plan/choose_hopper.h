#pragma once

#include <limits>
#include <vector>

#include "plan/plan.h"

namespace mxmm::hopper {

struct Choice {
  Plan plan;
  double cycles = std::numeric_limits<double>::infinity();  // modelled; infinite if none can run
};

// The least time in which the weights can arrive.
double memory_cycles(const Problem& problem);

Choice choose(const Problem& problem, const Device& device);

// Outlines for every instance and every way to deal tiles. Some may not be able to run.
std::vector<Plan> every_plan(const Problem& problem, const Device& device);

}  // namespace mxmm::hopper
