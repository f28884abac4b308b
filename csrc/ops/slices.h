// Parts of a product, as views. They begin at multiples of kSliceUnit, and so with a block.
#pragma once

#include <cstdint>

#include "plan/params.h"

namespace mxmm::ops {

// The caller leaves the batches of groups whole, and shifts their offsets to a range of tokens.
LinearParams with_batches(LinearParams params, int64_t first, int64_t count);
LinearParams with_tokens(LinearParams params, int64_t first, int64_t count);
LinearParams with_outputs(LinearParams params, int64_t first, int64_t count);

}  // namespace mxmm::ops
