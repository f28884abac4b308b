// The device's counterparts of cpu/quantize.h, with the same contracts and the same results.
#pragma once

#include "formats/recipes.h"
#include "kernels/runtime.h"

namespace mxmm::cuda {

void global_scale(const Queue& queue, const Matrix& x, float range, bool per_row, float* out);
void quantize(const Queue& queue, const Matrix& x, const Matrix& out, Recipe recipe);

// What quantize does under Recipe::kMse.
void quantize_by_search(const Queue& queue, const Matrix& x, const Matrix& out);

}  // namespace mxmm::cuda
