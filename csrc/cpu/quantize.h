#pragma once

#include "cpu/parallel.h"
#include "formats/recipes.h"

namespace mxmm::cpu {

// Writes the global scale of each row, or of each matrix, of the dense `x` to the contiguous `out`.
// `range` is the format's global_range.
void global_scale(const Matrix& x, float range, bool per_row, float* out, const Threads& threads);

// Fills the contiguous codes and scales of `out` from the dense `x`, under out's global scale.
void quantize(const Matrix& x, const Matrix& out, Recipe recipe, const Threads& threads);

}  // namespace mxmm::cpu
