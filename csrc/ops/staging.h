// One planned product: gives the operands the form that the plan's kernel reads, and launches it.
#pragma once

#include <vector>

#include "kernels/quantize/activations.h"
#include "ops/operand.h"
#include "plan/fusion.h"
#include "plan/params.h"
#include "plan/plan.h"

namespace mxmm::ops {

// Where an op's products run.
struct Site {
  const cuda::Queue& queue;
  const Device& device;            // as the planner is told of it
  const Tensor& like;              // any tensor on that device
  const OptionalTensor& w_scales;  // the tensor that holds w's block scales
  // Only for a plan that takes them. With a feed, x gives nothing but its shape.
  const cuda::RowFeed* feed = nullptr;
  const Fusion* fusion = nullptr;
};

// Memory from torch's allocator, which gives it out again in the order of the stream, and keeps it
// for a graph that is being captured. So it need only live until its kernels are launched.
class Workspaces {
 public:
  explicit Workspaces(const Site& site) : like_(site.like) {}

  View take(int64_t batches, int64_t rows, int64_t row_bytes, int item_bytes);

 private:
  const Tensor& like_;
  std::vector<Tensor> tensors_;
};

// A dense x, or a copy if its rows would be slow to read one by one.
Matrix with_contiguous_rows(const cuda::Queue& queue, const Matrix& x, Workspaces& workspaces);

// With what the operands say; the caller's wishes are left at their defaults.
Problem problem_of(const LinearParams& params);

// If the problem quantises x and a detour has done so already, x is taken as it is.
void run_plan(const Site& site, LinearParams params, const Problem& problem, const Plan& plan);

}  // namespace mxmm::ops
