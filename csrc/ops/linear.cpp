// The linear op: checks, then the CPU back end or a planned kernel.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "cpu/linear.h"
#include "ops/context.h"
#include "ops/operand.h"

namespace mxmm::ops {
namespace {

Tensor linear(Tensor x, OptionalTensor x_scales, OptionalTensor x_global_scale, int64_t x_format,
              Tensor w, OptionalTensor w_scales, OptionalTensor w_global_scale, int64_t w_format,
              OptionalTensor bias, int64_t out_format, std::optional<std::vector<int64_t>>) {
  const Shape sizes = x.sizes();
  std::vector<int64_t> shape(sizes.begin(), sizes.end());
  int64_t rows = 1;
  for (size_t i = 0; i + 1 < shape.size(); ++i) rows *= shape[i];
  if (w.dim() == 2 && x.dim() > 2) x = torch::stable::reshape(x, {rows, shape.back()});
  LinearParams params;
  params.x = checked_matrix({"x", checked_format(x_format), x, x_scales, x_global_scale});
  params.w = checked_matrix({"w", checked_format(w_format), w, w_scales, w_global_scale});
  STD_TORCH_CHECK(params.x.columns == params.w.columns, "x has K = ", params.x.columns,
                  " but w has K = ", params.w.columns);
  if (bias) params.bias = dense_matrix(*bias, "bias");
  shape.back() = params.w.rows;
  Tensor out = torch::stable::new_empty(x, shape, dense_dtype(checked_format(out_format)));
  params.out =
      dense_matrix(w.dim() == 2 ? torch::stable::view(out, {rows, shape.back()}) : out, "out");
  cpu::linear(params, cpu_threads());
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mxmm, library) {
  library.def(
      "_linear(Tensor x, Tensor? x_scales, Tensor? x_global_scale, int x_format, Tensor w, "
      "Tensor? w_scales, Tensor? w_global_scale, int w_format, Tensor? bias, int out_format, "
      "int[]? plan) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(mxmm, CPU, library) { library.impl("_linear", TORCH_BOX(&linear)); }

}  // namespace mxmm::ops
