// Operands for the check of the instruction sets. Their sums are exact in fp32, or have only one
// term that isn't zero. Two kernels that are right then agree exactly, in whatever order they add.
#pragma once

#include <cstdint>
#include <vector>

#include "formats/matrix.h"

namespace mxmm::cpu {

class Sample {
 public:
  // Random and small, with a global scale for each row. Two of them sum exactly up to K = 8192.
  // Columns lie `spacing` places apart.
  static Sample ordinary(Format format, int64_t rows, int64_t columns, int spacing = 1);
  // Each code, and each byte scale, as the one term of a row. Of a dense type, each top byte.
  static Sample every_code_in_rows(Format format);
  // The same, side by side.
  static Sample every_code_in_a_row(Format format);

  Sample(const Sample&) = delete;
  Sample(Sample&&) = default;

  const Matrix& matrix() const { return matrix_; }

 private:
  // Rows start `step` columns after one another.
  Sample(Format format, int64_t rows, int64_t columns, int64_t step, int spacing = 1);

  std::vector<uint8_t> codes_;
  std::vector<uint8_t> scales_;
  std::vector<float> global_scales_;
  Matrix matrix_;
};

}  // namespace mxmm::cpu
