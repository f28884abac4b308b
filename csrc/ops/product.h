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
};

Invariance checked_invariance(int64_t id);

// All that a back end is given but `out`, whose shape goes to `shape`. Leading dimensions that w
// lacks become rows, in the product's own x and c too.
LinearParams checked(Product& product, Integers& shape);

// The parts of that for a bias, for a row of biases for each of w's experts, and for c.
Matrix checked_bias(const Tensor& bias, const char* name, const Tensor& w, int64_t n);
Matrix checked_biases(const Tensor& bias, const char* name, const Tensor& w, int64_t n);
Matrix checked_c(Tensor& c, const char* name, const Tensor& w, const Integers& shape);

}  // namespace mxmm::ops
