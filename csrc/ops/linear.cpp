// The linear op: checks, then the CPU back end or a planned kernel.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <tuple>
#include <utility>
#include <vector>

#include "cpu/linear.h"
#include "cpu/quantize.h"
#include "ops/context.h"
#include "ops/gpu_linear.h"
#include "ops/operand.h"

namespace mxmm::ops {
namespace {

using torch::stable::new_empty;

// Checks that x [..., K] meets w [N, K], or x [B, M, K] meets w [B, N, K]. In the first case the
// leading dimensions of x become its rows, in `x.codes` too. A transposed w is stored as [K, N].
LinearParams checked_operands(Operand& x, const Operand& w, bool transposed, bool fp8_activations) {
  const int64_t x_rank = x.codes.dim();
  const int64_t w_rank = w.codes.dim();
  STD_TORCH_CHECK(w_rank == 2 || (w_rank == 3 && x_rank == 3 && x.codes.size(0) == w.codes.size(0)),
                  "w has shape ", to_text(w.codes.sizes()), " and x has shape ",
                  to_text(x.codes.sizes()), "; w must be [N, K], or [B, N, K] with x [B, M, K]");
  check_same_device(x.codes, "x", w.codes, "w");
  if (w_rank == 2 && x_rank > 2) {
    STD_TORCH_CHECK(info(x.format).dense(), "x.codes has shape ", to_text(x.codes.sizes()),
                    "; a packed x must be a matrix or a row");
    int64_t rows = 1;
    for (int64_t i = 0; i + 1 < x_rank; ++i) rows *= x.codes.size(i);
    x.codes = torch::stable::reshape(x.codes, {rows, x.codes.size(x_rank - 1)});
  }
  LinearParams params;
  params.x = checked_matrix(x);
  params.w = checked_matrix(w);
  params.transposed = transposed;
  const int64_t w_k = transposed ? params.w.rows : params.w.columns;
  STD_TORCH_CHECK(params.k() == w_k, "x has K = ", params.k(), " but w has K = ", w_k,
                  "; the dimensions that are summed over must match");
  STD_TORCH_CHECK(!fp8_activations || info(x.format).dense(), "x is ", info(x.format).name,
                  "; fp8_activations quantises a dense x");
  STD_TORCH_CHECK(!fp8_activations || !transposed,
                  "fp8_activations and transposed are both set; quantise x first");
  STD_TORCH_CHECK(x.format == w.format || !info(x.format).dense() || !info(w.format).dense(),
                  "x is ", info(x.format).name, " but w is ", info(w.format).name,
                  "; two dense operands must share a dtype");
  return params;
}

Matrix checked_bias(const Tensor& bias, const Tensor& w, int64_t n) {
  STD_TORCH_CHECK(bias.dim() == 1 && bias.size(0) == n, "bias has shape ", to_text(bias.sizes()),
                  "; it must be [", n, "], one value for each column of the output");
  check_same_device(bias, "bias", w, "w");
  return dense_matrix(bias, "bias");
}

void run_on_cpu(LinearParams& params, const Tensor& x_values, bool fp8_activations) {
  const cpu::Threads threads = cpu_threads();
  if (!fp8_activations) {
    cpu::linear(params, threads);
    return;
  }
  const Matrix x = params.x;
  const Tensor codes = new_empty(x_values, {x.batches, x.rows, x.columns}, ScalarType::Byte);
  const Tensor scales = new_empty(x_values, {x.batches, x.rows, 1}, ScalarType::Float);
  params.x = checked_matrix({"x", Format::kFp8, codes, {}, scales});
  cpu::global_scale(x, global_range(Format::kFp8), true,
                    static_cast<float*>(scales.mutable_data_ptr()), threads);
  cpu::quantize(x, params.x, Recipe::kAmax, threads);
  cpu::linear(params, threads);
}

Tensor linear(Tensor x_codes, OptionalTensor x_scales, OptionalTensor x_global_scale,
              int64_t x_format, Tensor w_codes, OptionalTensor w_scales,
              OptionalTensor w_global_scale, int64_t w_format, OptionalTensor bias,
              int64_t out_format_id, const std::optional<Integers>& plan, bool transposed,
              bool fp8_activations) {
  Integers shape = x_codes.sizes().vec();
  Operand x{"x", checked_format(x_format), std::move(x_codes), std::move(x_scales),
            std::move(x_global_scale)};
  const Operand w{"w", checked_format(w_format), std::move(w_codes), std::move(w_scales),
                  std::move(w_global_scale)};
  LinearParams params = checked_operands(x, w, transposed, fp8_activations);
  if (bias) params.bias = checked_bias(*bias, w.codes, params.n());
  const Format out_format = checked_format(out_format_id);
  STD_TORCH_CHECK(info(out_format).dense(), "the output format is ", info(out_format).name,
                  "; it must be bf16, fp16 or fp32");

  shape.back() = params.n();
  Tensor out = new_empty(x.codes, shape, dense_dtype(out_format));
  if (out.numel() == 0) return out;
  params.out = fresh_matrix(out, out_format, params.w.batches, params.x.rows, params.n());
  if (out.is_cuda()) {
    run_on_gpu(params, x.codes, fp8_activations, plan);
  } else {
    STD_TORCH_CHECK(!plan, "plan names a GPU kernel, but the operands are on the CPU");
    run_on_cpu(params, x.codes, fp8_activations);
  }
  return out;
}

// What the planner would be told about these operands: the fields of Problem, and of Device.
std::tuple<Integers, Integers> planner_input(Tensor x_codes, OptionalTensor x_scales,
                                             OptionalTensor x_global_scale, int64_t x_format,
                                             Tensor w_codes, OptionalTensor w_scales,
                                             OptionalTensor w_global_scale, int64_t w_format,
                                             OptionalTensor bias, bool transposed,
                                             bool fp8_activations) {
  Operand x{"x", checked_format(x_format), std::move(x_codes), std::move(x_scales),
            std::move(x_global_scale)};
  const Operand w{"w", checked_format(w_format), std::move(w_codes), std::move(w_scales),
                  std::move(w_global_scale)};
  const Problem p =
      problem_of(checked_operands(x, w, transposed, fp8_activations), fp8_activations);
  if (bias) checked_bias(*bias, w.codes, p.n);
  const Device d = w.codes.is_cuda() ? *CudaScope(w.codes).queue().device : Device{};
  const auto id = [](auto value) { return static_cast<int64_t>(value); };
  return {{id(p.x_format), id(p.w_format), p.batches, p.m, p.n, p.k, id(p.w_aligned),
           id(p.scales_aligned), id(p.transposed), id(p.w_row_scales), id(p.quantizes_x)},
          {d.arch, d.sms, d.shared_bytes, d.shared_bytes_per_sm, id(d.has_wgmma)}};
}

void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("_linear", TORCH_BOX(&linear));
  library.impl("_linear_forward", TORCH_BOX(&linear));
  library.impl("_planner_input", TORCH_BOX(&planner_input));
}

}  // namespace

#define MXMM_OPERANDS                                                            \
  "Tensor x, Tensor? x_scales, Tensor? x_global_scale, int x_format, Tensor w, " \
  "Tensor? w_scales, Tensor? w_global_scale, int w_format, Tensor? bias"
#define MXMM_FLAGS "bool transposed=False, bool fp8_activations=False"
#define MXMM_LINEAR "(" MXMM_OPERANDS ", int out_format, int[]? plan, " MXMM_FLAGS ") -> Tensor"

// Saved programs hold calls to these ops, so a new argument goes last and has a default.
STABLE_TORCH_LIBRARY_FRAGMENT(mxmm, library) {
  // Python gives _linear a backward, which costs host time even where no gradient is wanted.
  library.def("_linear" MXMM_LINEAR);
  library.def("_linear_forward" MXMM_LINEAR);
  library.def("_planner_input(" MXMM_OPERANDS ", " MXMM_FLAGS ") -> (int[], int[])");
}

STABLE_TORCH_LIBRARY_IMPL(mxmm, CPU, library) { register_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(mxmm, CUDA, library) { register_kernels(library); }

}  // namespace mxmm::ops
