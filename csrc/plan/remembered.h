// Ranking the Hopper kernel's plans takes microseconds of an eager call, and models repeat their
// shapes.
#pragma once

#include "plan/plan.h"

namespace mxmm {

// The same as choose(). Each thread remembers a bounded number of its answers.
Plan choose_or_recall(const Problem& problem, const Device& device);

}  // namespace mxmm
