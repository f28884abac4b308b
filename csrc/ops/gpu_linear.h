// The product op on a GPU: plans the checked operands, and runs the plan or a detour.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "ops/settings.h"
#include "ops/staging.h"
#include "plan/detour.h"

namespace mxmm::ops {

using Integers = std::vector<int64_t>;

// What the planner is told on the queue's device, or without a queue on one that gains nothing.
// `operands` comes from problem_of.
std::pair<Problem, Device> planner_input(const Problem& operands, const cuda::Queue* queue,
                                         Fp8Activations fp8, Invariance invariance);

// How a product is to run.
struct Course {
  Problem problem;
  Device device;
  Plan plan;
  std::optional<Detour> detour;  // in the plan's place
};

// `forced` is a plan's or a detour's integers. There must be outputs.
Course plan_on_gpu(const Problem& operands, const cuda::Queue& queue, Fp8Activations fp8,
                   const std::optional<Integers>& forced, Invariance invariance);

void run_on_gpu(const Site& site, LinearParams& params, const Course& course);

}  // namespace mxmm::ops
