// The product op on a GPU: plans the checked operands, gives x the form that the plan reads, and
// launches.
#pragma once

#include <optional>
#include <vector>

#include "ops/operand.h"
#include "plan/params.h"
#include "plan/plan.h"

namespace mxmm::ops {

using Integers = std::vector<int64_t>;

// What an output's bits must not depend on: the other rows of x and their number, and with the last
// the number of w's too. Saved programs hold these values.
enum class Invariance : uint8_t { kNone, kRows, kRowsAndColumns };

// With `fp8_activations` x must be dense, and is multiplied as if quantised to fp8 row by row.
Problem problem_of(const LinearParams& params, bool fp8_activations);

// `x_codes` and `w_scales` are tensors that `params` views. There must be outputs.
void run_on_gpu(LinearParams& params, const Tensor& x_codes, const OptionalTensor& w_scales,
                bool fp8_activations, const std::optional<Integers>& forced,
                Invariance invariance = Invariance::kNone);

}  // namespace mxmm::ops
