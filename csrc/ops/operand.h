// Turns an op's tensors into checked Matrix views. After these checks no kernel needs its own.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "formats/matrix.h"

namespace mxmm::ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

// Kernels count rows and columns in 32 bits, with room to round up to a tile. Offsets are 64-bit.
constexpr int64_t kMaxExtent = (int64_t{1} << 31) - (1 << 16);

std::string to_text(Shape shape);
std::string device_name(const Tensor& tensor);

// How many its storage holds after the last one of a tensor that has any. Negative if it is short.
int64_t spare_elements(const Tensor& tensor);

Format checked_format(int64_t id);
Format dense_format(ScalarType dtype, const char* name);
ScalarType dense_dtype(Format format);

void check_same_device(const Tensor& tensor, const char* name, const Tensor& other,
                       const char* other_name);

// The tensors of one operand. `codes` is [rows, columns] or [batches, rows, columns]: bytes for a
// packed format, the values themselves for a dense one. One dimension counts as one row.
struct Operand {
  const char* name;  // as the user knows it
  Format format;
  Tensor codes;
  OptionalTensor scales;
  OptionalTensor global_scale;
  const char* global_scale_part = ".global_scale";  // follows `name` in messages
};

void check_dtype(const Operand& operand);
// For an operand with the batches and rows of `matrix`.
View checked_global_scale(const Operand& operand, const Matrix& matrix);

// The view borrows the tensors' memory: keep them until the work is launched.
Matrix checked_matrix(const Operand& operand);
Matrix dense_matrix(const Tensor& tensor, const char* name);
// Of a tensor whose shape and dtype the caller has checked.
View checked_view(const Tensor& tensor, const char* name);

// Merges all dimensions but the last, in a copy if their strides need one.
Tensor as_rows(const Tensor& tensor, const char* name);

// A view of a contiguous tensor that the op just allocated.
Matrix fresh_matrix(const Tensor& tensor, Format format, int64_t batches, int64_t rows,
                    int64_t columns);

}  // namespace mxmm::ops
