#pragma once

#include "ops/staging.h"

namespace mxmm::ops {

// Has torch write the bare sums of two dense operands to the fp32 `params.out`. Returns false, with
// nothing written, where torch cannot.
bool multiply_by_torch(const Site& site, const LinearParams& params);

}  // namespace mxmm::ops
