// When activations="auto" quantises x.
#pragma once

#include "plan/plan.h"

namespace mxmm {

// Whether `rounded`, which is `exact` with x quantised by the op, is safely the faster of the two.
bool rounding_pays(const Problem& exact, const Problem& rounded, const Device& device);

}  // namespace mxmm
