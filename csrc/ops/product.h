// The product op's arguments, and their checks.
#pragma once

#include <optional>

#include "ops/gpu_linear.h"

namespace mxmm::ops {

// alpha x w^T + bias + beta c. x [..., K] meets w [N, K], or x [B, M, K] meets w [B, N, K].
struct Product {
  Operand x;
  Operand w;
  OptionalTensor bias;
  Format out_format;
  bool transposed;                    // w is stored as [..., K, N]
  std::optional<Format> activations;  // what each row of a dense x is first quantised to
  Invariance invariance;
  OptionalTensor offsets;  // the ends of groups of x [T, K], each with its matrix of w [E, N, K]
  OptionalTensor c;
  double alpha;
  double beta;
  OptionalTensor out_global_scale;
  std::optional<Integers> plan;
  bool only_if_faster;  // `activations` may be left out
  bool fast_accum;
  const cuda::RowFeed* feed = nullptr;  // see Fp8Activations
};

Invariance checked_invariance(int64_t id);

// All that a back end is given but `out`, whose shape goes to `shape`. Leading dimensions that w
// lacks become rows, in the product's own x and c too.
LinearParams checked(Product& product, Integers& shape);

// Checks the product, and tells whether it may be given a feed.
bool takes_feed(Product& product);

// Checks and runs a product whose output is dense.
Tensor dense_product(Product& product);

}  // namespace mxmm::ops
