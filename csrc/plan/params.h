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
};

}  // namespace mxmm
