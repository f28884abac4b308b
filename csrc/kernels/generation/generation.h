// The small kernels of generating. All may start before their predecessor ends, and let
// their successor start early.
#pragma once

#include "formats/generation.h"
#include "kernels/runtime.h"

namespace mxmm::cuda {

void rotate(const Queue& queue, const Rotation& job);
void merge(const Queue& queue, const Merge& job);
void choose(const Queue& queue, const Choice& job);
// With noise, `scratch` has room for each row's tokens.
void pick(const Queue& queue, const Pick& job, Pick::Candidate* scratch);

}  // namespace mxmm::cuda
