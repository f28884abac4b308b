// The grouped_linear op: each group of x's rows meets its own expert's matrix.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <utility>

#include "ops/context.h"
#include "ops/cpu_linear.h"
#include "ops/gpu_linear.h"
#include "ops/linear.h"
#include "ops/memory.h"
#include "ops/operand.h"

namespace mxmm::ops {
namespace {

View checked_offsets(const Tensor& offsets, const Tensor& w) {
  STD_TORCH_CHECK(offsets.scalar_type() == ScalarType::Int, "offsets is ", offsets.scalar_type(),
                  "; it must be int32, as from counts.cumsum(0, dtype=torch.int32)");
  STD_TORCH_CHECK(offsets.dim() == 1 && offsets.size(0) == w.size(0), "offsets has shape ",
                  to_text(offsets.sizes()), "; it must be [", w.size(0),
                  "], the end of each expert's rows, with no leading zero");
  check_same_device(offsets, "offsets", w, "w");
  return checked_view(offsets, "offsets");
}

// As a batch of single rows.
Matrix checked_biases(const Tensor& bias, const Tensor& w, int64_t n) {
  STD_TORCH_CHECK(bias.dim() == 2 && bias.size(0) == w.size(0) && bias.size(1) == n,
                  "bias has shape ", to_text(bias.sizes()), "; it must be [", w.size(0), ", ", n,
                  "], a row for each expert");
  check_same_device(bias, "bias", w, "w");
  Matrix matrix = dense_matrix(bias, "bias");
  std::swap(matrix.batches, matrix.rows);
  std::swap(matrix.codes.batch_stride, matrix.codes.row_stride);
  return matrix;
}

LinearParams checked_groups(const Tensor& x, const Operand& w, const Tensor& offsets,
                            const OptionalTensor& bias, bool transposed) {
  STD_TORCH_CHECK(x.dim() == 2, "x has shape ", to_text(x.sizes()),
                  "; it must be [T, K], with its rows sorted by expert");
  STD_TORCH_CHECK(w.codes.dim() == 3, "w has shape ", to_text(w.codes.sizes()),
                  "; it must be [E, N, K], a matrix for each expert");
  check_same_device(x, "x", w.codes, "w");
  LinearParams params;
  params.x = dense_matrix(x, "x");
  params.w = checked_matrix(w);
  params.transposed = transposed;
  check_sums_match(params);
  STD_TORCH_CHECK(!transposed || !params.w.has_row_scales(),
                  "w has a global scale for each row, which lies along the transposed sum; "
                  "multiply x by it first");
  params.offsets = checked_offsets(offsets, w.codes);
  if (bias) params.bias = checked_biases(*bias, w.codes, params.n());
  return params;
}

Tensor grouped_linear(const Tensor& x, Tensor w_codes, OptionalTensor w_scales,
                      OptionalTensor w_global_scale, int64_t w_format, const Tensor& offsets,
                      const OptionalTensor& bias, int64_t out_format_id, bool transposed,
                      const std::optional<Integers>& plan, int64_t invariance_id) {
  const Invariance invariance = checked_invariance(invariance_id);
  const Operand w{"w", checked_format(w_format), std::move(w_codes), std::move(w_scales),
                  std::move(w_global_scale)};
  LinearParams params = checked_groups(x, w, offsets, bias, transposed);
  const Format out_format = checked_dense_output(out_format_id);
  STD_TORCH_CHECK(!plan || x.is_cuda(), "plan names a GPU kernel, but the operands are on the CPU");

  Tensor out = new_tensor(x, {params.x.rows, params.n()}, dense_dtype(out_format));
  if (out.numel() == 0) return out;
  if (params.w.batches == 0) return torch::stable::zero_(out);
  params.out = fresh_matrix(out, out_format, 1, params.x.rows, params.n());
  params.out.codes.batch_stride = 0;
  if (x.is_cuda()) {
    run_on_gpu(params, x, w.scales, false, plan, invariance);
  } else {
    multiply_on_cpu(params, invariance != Invariance::kNone);
  }
  return out;
}

PlannerFields grouped_planner_input(const Tensor& x, Tensor w_codes, OptionalTensor w_scales,
                                    OptionalTensor w_global_scale, int64_t w_format,
                                    const Tensor& offsets, const OptionalTensor& bias,
                                    bool transposed) {
  const Operand w{"w", checked_format(w_format), std::move(w_codes), std::move(w_scales),
                  std::move(w_global_scale)};
  return planner_fields(problem_of(checked_groups(x, w, offsets, bias, transposed), false), x);
}

void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("_grouped_linear", MXMM_BOX(grouped_linear));
  library.impl("_grouped_linear_forward", MXMM_BOX(grouped_linear));
  library.impl("_grouped_planner_input", MXMM_BOX(grouped_planner_input));
}

}  // namespace

#define MXMM_GROUPS                                                              \
  "Tensor x, Tensor w, Tensor? w_scales, Tensor? w_global_scale, int w_format, " \
  "Tensor offsets, Tensor? bias"
#define MXMM_GROUPED \
  "(" MXMM_GROUPS ", int out_format, bool transposed, int[]? plan, int invariance=0) -> Tensor"

// As with _linear, Python gives the first a backward, and saved programs hold calls to it.
STABLE_TORCH_LIBRARY_FRAGMENT(mxmm, library) {
  library.def("_grouped_linear" MXMM_GROUPED);
  library.def("_grouped_linear_forward" MXMM_GROUPED);
  library.def("_grouped_planner_input(" MXMM_GROUPS ", bool transposed) -> (int[], int[])");
}

STABLE_TORCH_LIBRARY_IMPL(mxmm, CPU, library) { register_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(mxmm, CUDA, library) { register_kernels(library); }

}  // namespace mxmm::ops
