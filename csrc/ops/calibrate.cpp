// The op that rounds a panel with error feedback: checks, then the CPU back end or a kernel.
#include "cpu/calibrate.h"

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <tuple>
#include <vector>

#include "kernels/calibrate/calibrate.h"
#include "ops/context.h"
#include "ops/memory.h"

namespace mxmm::ops {
namespace {

const float* floats_of(const Tensor& tensor, const char* name, const std::vector<int64_t>& shape,
                       const Tensor& weights) {
  check_same_device(tensor, name, weights, "weights");
  STD_TORCH_CHECK(tensor.scalar_type() == ScalarType::Float, name, " is ", tensor.scalar_type(),
                  "; it must be Float");
  const Shape sizes = tensor.sizes();
  STD_TORCH_CHECK(std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end()), name,
                  " has shape ", to_text(sizes), "; it must be ", to_text(shape));
  STD_TORCH_CHECK(tensor.is_contiguous(), name, " has strides ", to_text(tensor.strides()),
                  "; it must be contiguous");
  return reinterpret_cast<const float*>(checked_view(tensor, name).data);
}

// The tensors are those of a Panel. Returns its errors, codes and scales.
std::tuple<Tensor, Tensor, Tensor> round_panel(const Tensor& weights, const Tensor& targets,
                                               const Tensor& feedback, const Tensor& importance,
                                               const Tensor& global_scale, int64_t format_id,
                                               int64_t recipe_id) {
  const Format format = checked_format(format_id);
  STD_TORCH_CHECK(visit(format, [](auto traits) { return kHasFeedback<decltype(traits)>; }),
                  "format is ", info(format).name,
                  "; it must be a packed format without fp32 block scales");
  STD_TORCH_CHECK(recipe_id >= 0 && recipe_id < kRecipeCount, "recipe id is ", recipe_id,
                  "; it must be from 0 to ", kRecipeCount - 1);
  const int group = visit(format, [](auto traits) { return kGroup<decltype(traits)>; });
  STD_TORCH_CHECK(weights.dim() == 2 && weights.size(0) <= kMaxPanel &&
                      weights.size(0) % group == 0 && weights.size(1) <= kMaxExtent,
                  "weights has shape ", to_text(weights.sizes()),
                  "; it must be [columns, rows], with a multiple of ", group, " columns up to ",
                  kMaxPanel);
  const int64_t columns = weights.size(0);
  const int64_t rows = weights.size(1);
  Panel panel{};
  panel.format = format;
  panel.recipe = static_cast<Recipe>(recipe_id);
  panel.columns = static_cast<int>(columns);
  panel.rows = rows;
  panel.weights = floats_of(weights, "weights", {columns, rows}, weights);
  panel.targets = floats_of(targets, "targets", {columns, rows}, weights);
  panel.feedback = floats_of(feedback, "feedback", {columns, columns}, weights);
  panel.importance = floats_of(importance, "importance", {columns}, weights);
  panel.global = floats_of(global_scale, "global_scale", {rows}, weights);

  const int64_t blocks = info(format).scale_bits > 0 ? columns / group : 0;
  Tensor errors = new_tensor(weights, {columns, rows});
  Tensor codes = new_tensor(weights, {columns, rows}, ScalarType::Byte);
  Tensor scales = new_tensor(weights, {blocks, rows}, ScalarType::Byte);
  if (weights.numel() == 0) return {errors, codes, scales};
  panel.errors = static_cast<float*>(errors.mutable_data_ptr());
  panel.codes = static_cast<uint8_t*>(codes.mutable_data_ptr());
  panel.scales = static_cast<uint8_t*>(scales.mutable_data_ptr());
  if (weights.is_cuda()) {
    const CudaScope scope(weights);
    if constexpr (kWithCuda) cuda::round_panel(scope.queue(), panel);
  } else {
    cpu::round_panel(panel, cpu_threads());
  }
  return {errors, codes, scales};
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("_round_panel", MXMM_BOX(round_panel));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mxmm, library) {
  library.def(
      "_round_panel(Tensor weights, Tensor targets, Tensor feedback, Tensor importance, "
      "Tensor global_scale, int format, int recipe) -> (Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(mxmm, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(mxmm, CUDA, library) { implement(library); }

}  // namespace mxmm::ops
