#include "ops/operand.h"

#include <torch/csrc/stable/ops.h>
#include <torch/headeronly/util/Exception.h>

#include <algorithm>
#include <array>

#include "ops/memory.h"

namespace mxmm::ops {
namespace {

int64_t storage_bytes(const Tensor& tensor) {
  int64_t bytes = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  return bytes;
}

// A view can outlive its bytes: FSDP and offloading hooks shrink a storage in place.
void check_storage(const Tensor& tensor, const char* name, const char* part) {
  STD_TORCH_CHECK(tensor.numel() == 0 || spare_elements(tensor) >= 0, name, part, " has shape ",
                  to_text(tensor.sizes()), " and strides ", to_text(tensor.strides()),
                  ", but its storage holds only ", storage_bytes(tensor),
                  " bytes; it was freed or shrunk, so restore it first");
}

// A tensor's last three dimensions; missing ones have size 1.
struct Extents {
  std::array<int64_t, 3> size{1, 1, 1};
  View view;
};

Extents extents(const Tensor& tensor, const char* name, const char* part) {
  const Shape sizes = tensor.sizes();
  const Shape strides = tensor.strides();
  STD_TORCH_CHECK(sizes.size() <= 3, name, part, " has shape ", to_text(sizes),
                  "; it must have at most 3 dimensions");
  check_storage(tensor, name, part);
  const auto item_bytes = static_cast<int64_t>(tensor.element_size());
  // Kernels write only through views of tensors that the op allocated.
  auto* data = static_cast<uint8_t*>(const_cast<void*>(tensor.const_data_ptr()));
  STD_TORCH_CHECK(reinterpret_cast<intptr_t>(data) % item_bytes == 0 || !tensor.is_cuda(), name,
                  part, " starts at an address that is no multiple of its ", item_bytes,
                  "-byte elements, which a GPU cannot read; copy its bytes to a new tensor");
  Extents result;
  std::array<int64_t, 3> stride{0, 0, item_bytes};
  for (size_t i = 0, at = 3 - sizes.size(); i < sizes.size(); ++i, ++at) {
    result.size[at] = sizes[i];
    // Torch bounds no stride of an empty tensor, which has no data, or of a lone element.
    if (sizes[i] > 1 && data != nullptr) stride[at] = strides[i] * item_bytes;
  }
  result.view = {data, stride[0], stride[1], stride[2]};
  return result;
}

// Whether one stride leads from each row to the next, so that reshaping allocates nothing.
bool has_even_rows(const Tensor& tensor) {
  if (tensor.numel() == 0) return true;
  const Shape sizes = tensor.sizes();
  const Shape strides = tensor.strides();
  std::optional<int64_t> next;
  for (size_t i = sizes.size() - 1; i-- > 0;) {
    if (sizes[i] == 1) continue;
    if (strides[i] != next.value_or(strides[i])) return false;
    next = strides[i] * sizes[i];
  }
  return true;
}

bool same_device(const Tensor& a, const Tensor& b) {
  return a.is_cuda() ? b.is_cuda() && a.get_device_index() == b.get_device_index()
                     : a.is_cpu() && b.is_cpu();
}

void check_part(const Operand& operand, const Tensor& tensor, const char* part, ScalarType dtype) {
  STD_TORCH_CHECK(tensor.scalar_type() == dtype, operand.name, part, " is ", tensor.scalar_type(),
                  "; ", info(operand.format).name, " needs ", dtype);
  STD_TORCH_CHECK(same_device(tensor, operand.codes), operand.name, part, " is on ",
                  device_name(tensor), " but its codes are on ", device_name(operand.codes),
                  "; move them to one device");
}

View checked_scales(const Operand& operand, const Matrix& matrix) {
  const FormatInfo& format = info(operand.format);
  STD_TORCH_CHECK(operand.scales.has_value() == (format.scale_bits > 0), operand.name, " is ",
                  format.name, ", which ", format.scale_bits > 0 ? "needs" : "takes no", " scales");
  if (!operand.scales) return {};
  check_part(operand, *operand.scales, ".scales",
             format.scale_bits == 8 ? ScalarType::Byte : ScalarType::Float);
  const Extents scales = extents(*operand.scales, operand.name, ".scales");
  const std::array<int64_t, 3> needed{matrix.batches,
                                      ceil_div<int64_t>(matrix.rows, format.block_rows),
                                      ceil_div<int64_t>(matrix.columns, format.block)};
  STD_TORCH_CHECK(scales.size == needed, operand.name, ".scales has shape ",
                  to_text(operand.scales->sizes()), "; ", format.name, " codes of shape ",
                  to_text(operand.codes.sizes()), " need ", needed[1], " rows of ", needed[2],
                  " for each matrix");
  return scales.view;
}

}  // namespace

std::string to_text(Shape shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string device_name(const Tensor& tensor) {
  if (tensor.is_cuda()) return "cuda:" + std::to_string(tensor.get_device_index());
  return tensor.is_cpu() ? "cpu" : "an unsupported device";
}

int64_t spare_elements(const Tensor& tensor) {
  const Shape sizes = tensor.sizes();
  const Shape strides = tensor.strides();
  int64_t spare = storage_bytes(tensor) / static_cast<int64_t>(tensor.element_size()) -
                  tensor.storage_offset() - 1;
  for (size_t i = 0; i < sizes.size() && spare >= 0; ++i) {
    int64_t reach = 0;
    const bool wraps = __builtin_mul_overflow(sizes[i] - 1, strides[i], &reach);
    spare = wraps || reach < 0 ? -1 : spare - reach;
  }
  return spare;
}

Format checked_format(int64_t id) {
  STD_TORCH_CHECK(id >= 0 && id < kFormatCount, "format id ", id, " is unknown; ids run from 0 to ",
                  kFormatCount - 1);
  return static_cast<Format>(id);
}

Format dense_format(ScalarType dtype, const char* name) {
  if (dtype == ScalarType::BFloat16) return Format::kBf16;
  if (dtype == ScalarType::Half) return Format::kFp16;
  STD_TORCH_CHECK(dtype == ScalarType::Float, name, " is ", dtype,
                  "; it must be bfloat16, float16 or float32");
  return Format::kFp32;
}

ScalarType dense_dtype(Format format) {
  if (format == Format::kBf16) return ScalarType::BFloat16;
  return format == Format::kFp16 ? ScalarType::Half : ScalarType::Float;
}

void check_same_device(const Tensor& tensor, const char* name, const Tensor& other,
                       const char* other_name) {
  // The dispatcher lets None through as a tensor that has no device.
  STD_TORCH_CHECK(tensor.defined() && other.defined(), tensor.defined() ? other_name : name,
                  " is None; it must be a tensor");
  STD_TORCH_CHECK(same_device(tensor, other), name, " is on ", device_name(tensor), " but ",
                  other_name, " is on ", device_name(other), "; move them to one device");
}

void check_dtype(const Operand& operand) {
  const Format format = operand.format;
  const ScalarType dtype = operand.codes.scalar_type();
  const bool dense = info(format).dense();
  const ScalarType needed = dense ? dense_dtype(format) : ScalarType::Byte;
  // State dicts, and so layers, tell some formats apart by the dtype of their bytes.
  const bool e5m2 = format == Format::kFp8E5m2 || format == Format::kMxfp8E5m2;
  const bool bytes = dtype == ScalarType::Char || (e5m2 && dtype == ScalarType::Float8_e5m2);
  STD_TORCH_CHECK(dtype == needed || (bytes && !dense), operand.name, dense ? "" : ".codes", " is ",
                  dtype, "; ", info(format).name, " needs ", needed);
}

View checked_global_scale(const Operand& operand, const Matrix& matrix) {
  if (!operand.global_scale) return {};
  const char* part = operand.global_scale_part;
  check_part(operand, *operand.global_scale, part, ScalarType::Float);
  const auto [size, view] = extents(*operand.global_scale, operand.name, part);
  STD_TORCH_CHECK((size[0] == 1 || size[0] == matrix.batches) &&
                      (size[1] == 1 || size[1] == matrix.rows) && size[2] == 1,
                  operand.name, part, " has shape ", to_text(operand.global_scale->sizes()),
                  "; it must broadcast to [..., ", matrix.rows, ", 1]");
  return view;
}

Matrix checked_matrix(const Operand& operand) {
  const FormatInfo& format = info(operand.format);
  const char* part = format.dense() ? "" : ".codes";
  STD_TORCH_CHECK(operand.codes.dim() > 0, operand.name, part,
                  " is a scalar; it needs at least one dimension");
  check_dtype(operand);
  const auto [size, view] = extents(operand.codes, operand.name, part);
  STD_TORCH_CHECK(format.code_bits != 6 || size[2] % 3 == 0, operand.name, part, " has ", size[2],
                  " bytes in a row; ", format.name, " packs each block of ", format.block,
                  " codes into ", format.block * format.code_bits / 8, " bytes");
  Matrix matrix;
  matrix.format = operand.format;
  matrix.batches = size[0];
  matrix.rows = size[1];
  const int64_t width = std::min(size[2], kMaxExtent + 1);  // keeps the product in range
  matrix.columns = format.dense() ? width : width * 8 / format.code_bits;
  matrix.codes = view;
  STD_TORCH_CHECK(
      matrix.batches <= kMaxExtent && matrix.rows <= kMaxExtent && matrix.columns <= kMaxExtent,
      operand.name, part, " has shape ", to_text(operand.codes.sizes()),
      "; each dimension must hold at most ", kMaxExtent, " elements");
  STD_TORCH_CHECK(matrix.columns % format.k_multiple() == 0, operand.name,
                  " has K = ", matrix.columns, "; ", format.name, " needs a multiple of ",
                  format.k_multiple());
  matrix.scales = checked_scales(operand, matrix);
  matrix.global_scale = checked_global_scale(operand, matrix);
  return matrix;
}

Matrix dense_matrix(const Tensor& tensor, const char* name) {
  return checked_matrix({name, dense_format(tensor.scalar_type(), name), tensor, {}, {}});
}

View checked_view(const Tensor& tensor, const char* name) { return extents(tensor, name, "").view; }

Tensor as_rows(const Tensor& tensor, const char* name) {
  const Shape sizes = tensor.sizes();
  int64_t rows = 1;
  for (const int64_t size : sizes.slice(0, sizes.size() - 1)) {
    rows = std::min(rows * std::min(size, kMaxExtent + 1), kMaxExtent + 1);
  }
  STD_TORCH_CHECK(std::max(rows, sizes.back()) <= kMaxExtent, name, " has shape ", to_text(sizes),
                  "; it must hold at most ", kMaxExtent, " rows in all, and as many columns");
  check_storage(tensor, name, "");
  const std::array<int64_t, 2> shape{rows, sizes.back()};
  return torch::stable::reshape(has_even_rows(tensor) ? tensor : contiguous_copy(tensor), shape);
}

Matrix fresh_matrix(const Tensor& tensor, Format format, int64_t batches, int64_t rows,
                    int64_t columns) {
  const int64_t bytes = info(format).code_bits / 8;
  const int64_t matrix_bytes = batches > 0 ? rows * columns * bytes : 0;  // or it may overflow
  const View view{static_cast<uint8_t*>(tensor.mutable_data_ptr()), matrix_bytes, columns * bytes,
                  bytes};
  return {format, batches, rows, columns, view, {}, {}};
}

}  // namespace mxmm::ops
