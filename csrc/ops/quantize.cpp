// The ops that convert between dense and packed formats: checks, then the CPU back end or a kernel.
#include "ops/quantize.h"

#include <torch/csrc/stable/library.h>

#include <tuple>
#include <utility>
#include <vector>

#include "cpu/dequantize.h"
#include "cpu/quantize.h"
#include "kernels/quantize/activations.h"
#include "kernels/quantize/dequantize.h"
#include "kernels/quantize/quantize.h"
#include "ops/context.h"
#include "ops/memory.h"

namespace mxmm::ops {
namespace {

constexpr int64_t kLongRow = 1024;  // columns

// The tensor's shape with its rows and columns replaced; a vector has only columns.
std::vector<int64_t> resized(const Tensor& tensor, int64_t rows, int64_t columns) {
  const Shape sizes = tensor.sizes();
  std::vector<int64_t> shape(sizes.begin(), sizes.end());
  shape.back() = columns;
  if (shape.size() > 1) shape[shape.size() - 2] = rows;
  return shape;
}

Recipe checked_recipe(int64_t id, Format format) {
  const bool mx = visit(format, [](auto traits) { return kIsMx<decltype(traits)>; });
  const bool searches = visit(format, [](auto traits) { return kCanSearch<decltype(traits)>; });
  const auto recipe = static_cast<Recipe>(id);
  const bool suits = recipe == Recipe::kMse ? searches : mx == (recipe != Recipe::kAmax);
  STD_TORCH_CHECK(id >= 0 && id < kRecipeCount && suits, "recipe id ", id, " does not suit ",
                  info(format).name, "; it takes ",
                  mx ? "1 (floor), 2 (rceil), 3 (even)" : "0 (amax)",
                  searches ? " or 4 (mse)" : "");
  return recipe;
}

// The result has x's dimensions with one column and, unless `per_row`, one row. The one scale of a
// lone matrix has no dimensions.
Tensor global_scale(const Tensor& x, int64_t format_id, bool per_row) {
  const Format format = checked_format(format_id);
  const float range = global_range(format);
  STD_TORCH_CHECK(range > 0, "format is ", info(format).name,
                  ", which computes no global scale; pass one or none to _quantize");
  const Matrix in = dense_matrix(x, "x");
  auto shape = resized(x, per_row ? in.rows : 1, 1);
  if (!per_row && x.dim() < 3) shape.clear();
  Tensor out = new_tensor(x, shape, ScalarType::Float);
  auto* data = static_cast<float*>(out.mutable_data_ptr());
  if (x.is_cuda()) {
    const CudaScope scope(x);
    if constexpr (kWithCuda) cuda::global_scale(scope.queue(), in, range, per_row, data);
  } else {
    cpu::global_scale(in, range, per_row, data, cpu_threads());
  }
  return out;
}

// Returns codes and scales. The scales are empty in a format that has none.
std::tuple<Tensor, Tensor> quantize(const Tensor& x, const OptionalTensor& global_scale,
                                    int64_t format_id, int64_t recipe_id) {
  const Format format = checked_format(format_id);
  const FormatInfo& traits = info(format);
  STD_TORCH_CHECK(!traits.dense(), "format is ", traits.name, "; it must be a packed format");
  const Recipe recipe = checked_recipe(recipe_id, format);
  const Matrix in = dense_matrix(x, "x");
  STD_TORCH_CHECK(in.columns % traits.k_multiple() == 0, "x has K = ", in.columns, "; ",
                  traits.name, " needs a multiple of ", traits.k_multiple());
  if (global_scale) check_same_device(*global_scale, "global_scale", x, "x");

  const bool scaled = traits.scale_bits > 0;
  const auto scales_shape = scaled ? resized(x, ceil_div<int64_t>(in.rows, traits.block_rows),
                                             ceil_div<int64_t>(in.columns, traits.block))
                                   : std::vector<int64_t>{0};
  Tensor codes =
      new_tensor(x, resized(x, in.rows, in.columns * traits.code_bits / 8), ScalarType::Byte);
  Tensor scales =
      new_tensor(x, scales_shape, traits.scale_bits == 32 ? ScalarType::Float : ScalarType::Byte);
  const Matrix out =
      checked_matrix({"x", format, codes, scaled ? scales : OptionalTensor{}, global_scale});
  if (x.is_cuda()) {
    const CudaScope scope(x);
    if constexpr (kWithCuda) cuda::quantize(scope.queue(), in, out, recipe);
  } else {
    cpu::quantize(in, out, recipe, cpu_threads());
  }
  return {codes, scales};
}

// Returns the codes and global scales of fp8 with a scale for each row. `interleaved` asks for the
// codes as the product op may lay them out for a GPU kernel.
std::tuple<Tensor, Tensor> quantize_rows(const Tensor& x, bool interleaved) {
  STD_TORCH_CHECK(x.is_cuda() || !interleaved,
                  "interleaved is set, but x is on the CPU; only GPU kernels read that layout");
  const Matrix in = dense_matrix(x, "x");
  const RowLayout layout = interleaved ? RowLayout::kInterleaved : RowLayout::kPlain;
  const int64_t bytes = row_bytes(layout, in.columns);
  // The one-pass kernel pads its rows and gives each a block, which suits long, contiguous ones.
  const bool one_pass = x.is_cuda() && bytes == in.columns && in.columns >= kLongRow &&
                        in.codes.column_stride == info(in.format).code_bits / 8;
  if (!interleaved && !one_pass) {
    constexpr auto kFp8 = static_cast<int64_t>(Format::kFp8);
    Tensor scales = global_scale(x, kFp8, true);
    return {std::get<0>(quantize(x, scales, kFp8, static_cast<int64_t>(Recipe::kAmax))), scales};
  }
  Tensor codes = new_tensor(x, resized(x, in.rows, bytes), ScalarType::Byte);
  Tensor scales = new_tensor(x, resized(x, in.rows, 1), ScalarType::Float);
  const Matrix out = checked_matrix({"x", Format::kFp8, codes, {}, scales});
  const CudaScope scope(x);
  if constexpr (kWithCuda) cuda::quantize_rows(scope.queue(), in, out, layout, true);
  return {codes, scales};
}

Tensor dequantize(const Tensor& codes, const OptionalTensor& scales,
                  const OptionalTensor& global_scale, int64_t format_id, int64_t out_format_id) {
  const Format out_format = checked_format(out_format_id);
  STD_TORCH_CHECK(info(out_format).dense(), "out_format is ", info(out_format).name,
                  "; it must be bf16, fp16 or fp32");
  const Matrix in =
      checked_matrix({"input", checked_format(format_id), codes, scales, global_scale});
  Tensor values = new_tensor(codes, resized(codes, in.rows, in.columns), dense_dtype(out_format));
  const Matrix out = dense_matrix(values, "out");
  if (codes.is_cuda()) {
    const CudaScope scope(codes);
    if constexpr (kWithCuda) cuda::dequantize(scope.queue(), in, out);
  } else {
    cpu::dequantize(in, out, cpu_threads());
  }
  return values;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("_global_scale", MXMM_BOX(global_scale));
  library.impl("_quantize", MXMM_BOX(quantize));
  library.impl("_quantize_rows", MXMM_BOX(quantize_rows));
  library.impl("_dequantize", MXMM_BOX(dequantize));
}

}  // namespace

Operand quantized_by_row(const Tensor& x, Format format) {
  format = row_format(format);
  if (format == Format::kFp8) {
    auto [codes, row_scales] = quantize_rows(x, false);
    return {"x", format, std::move(codes), {}, std::move(row_scales)};
  }
  const auto id = static_cast<int64_t>(format);
  OptionalTensor row_scales;
  if (global_range(format) > 0) row_scales = global_scale(x, id, true);
  auto [codes, scales] = quantize(x, row_scales, id, static_cast<int64_t>(default_recipe(format)));
  const bool scaled = info(format).scale_bits > 0;
  return {"x", format, std::move(codes), scaled ? scales : OptionalTensor{}, std::move(row_scales)};
}

STABLE_TORCH_LIBRARY_FRAGMENT(mxmm, library) {
  library.def("_global_scale(Tensor x, int format, bool per_row) -> Tensor");
  library.def(
      "_quantize(Tensor x, Tensor? global_scale, int format, int recipe) -> (Tensor, Tensor)");
  library.def("_quantize_rows(Tensor x, bool interleaved) -> (Tensor, Tensor)");
  library.def(
      "_dequantize(Tensor codes, Tensor? scales, Tensor? global_scale, int format, "
      "int out_format) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(mxmm, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(mxmm, CUDA, library) { implement(library); }

}  // namespace mxmm::ops
