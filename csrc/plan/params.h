// What the op layer hands to a back end. Everything here has been checked.
#pragma once

#include <cstdint>

#include "formats/matrix.h"

namespace mxmm {

// out[b, m, n] = sum over k of x[b, m, k] w[b, n, k], times both global scales, plus bias[n].
struct LinearParams {
  Matrix x;
  Matrix w;
  Matrix bias;  // dense, one row; codes.data is null without a bias
  Matrix out;   // dense and contiguous
  // The sum takes w[b, k, n], so w's blocks lie across it and its row scales along it. `w` still
  // describes the bytes as they are stored.
  bool transposed = false;

  MXMM_INLINE int64_t n() const { return transposed ? w.columns : w.rows; }
  MXMM_INLINE int64_t k() const { return x.columns; }
};

}  // namespace mxmm
