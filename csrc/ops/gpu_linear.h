// The product op on a GPU: plans the checked operands, and runs the plan or a detour.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "kernels/quantize/activations.h"
#include "ops/operand.h"
#include "plan/params.h"
#include "plan/plan.h"

namespace mxmm::ops {

using Integers = std::vector<int64_t>;

// What an output's bits must not depend on: the other rows of x and their number, and with the last
// the number of w's too. Saved programs hold these values.
enum class Invariance : uint8_t { kNone, kRows, kRowsAndColumns };

// What the caller allows to be lost. `wanted` multiplies a dense x as if quantised to fp8 by rows.
struct Fp8Activations {
  bool wanted = false;
  bool only_if_faster = false;
  bool fast_accum = false;
  const cuda::RowFeed* feed = nullptr;  // in x's place; only where takes_feed()
};

// What the planner is told on the queue's device, or without a queue on one that gains nothing.
std::pair<Problem, Device> planner_input(const LinearParams& params, const cuda::Queue* queue,
                                         Fp8Activations fp8, Invariance invariance);

// Whether one launch would quantise all of x, and nothing else would read it.
bool takes_feed(const LinearParams& params, const Tensor& x_codes, Fp8Activations fp8,
                Invariance invariance);

// `forced` is a plan's or a detour's integers.
// `x_codes` and `w_scales` are tensors that `params` views. There must be outputs.
void run_on_gpu(LinearParams& params, const Tensor& x_codes, const OptionalTensor& w_scales,
                Fp8Activations fp8, const std::optional<Integers>& forced,
                Invariance invariance = Invariance::kNone);

}  // namespace mxmm::ops
