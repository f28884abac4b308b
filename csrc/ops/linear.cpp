// The linear and matmul ops: checks, then the CPU back end or a planned kernel.
#include "ops/linear.h"

#include <torch/csrc/stable/library.h>

#include <cmath>
#include <limits>
#include <tuple>
#include <utility>
#include <vector>

#include "cpu/quantize.h"
#include "ops/context.h"
#include "ops/cpu_linear.h"
#include "ops/gpu_linear.h"
#include "ops/memory.h"
#include "ops/native.h"
#include "ops/operand.h"

namespace mxmm::ops {
namespace {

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
    check_dtype(x);
    x.codes = as_rows(x.codes, "x");
  }
  LinearParams params;
  params.x = checked_matrix(x);
  params.w = checked_matrix(w);
  params.transposed = transposed;
  check_sums_match(params);
  STD_TORCH_CHECK(!fp8_activations || info(x.format).dense(), "x is ", info(x.format).name,
                  "; fp8_activations quantises a dense x");
  STD_TORCH_CHECK(!fp8_activations || !transposed,
                  "fp8_activations and transposed are both set; quantise x first");
  STD_TORCH_CHECK(!fp8_activations || !x.global_scale,
                  "x has a global scale, which fp8_activations would replace; quantise x first");
  return params;
}

Matrix checked_bias(const Tensor& bias, const Tensor& w, int64_t n) {
  STD_TORCH_CHECK(bias.dim() == 1 && bias.size(0) == n, "bias has shape ", to_text(bias.sizes()),
                  "; it must be [", n, "], one value for each column of the output");
  check_same_device(bias, "bias", w, "w");
  return dense_matrix(bias, "bias");
}

Matrix checked_c(const Tensor& c, const Tensor& w, const Integers& shape) {
  STD_TORCH_CHECK(c.sizes().equals(shape), "c has shape ", to_text(c.sizes()),
                  "; it must have the output's, ", to_text(shape));
  check_same_device(c, "c", w, "w");
  return dense_matrix(c, "c");
}

float checked_factor(double value, const char* name) {
  STD_TORCH_CHECK(!std::isfinite(value) || std::abs(value) <= std::numeric_limits<float>::max(),
                  name, " is ", value, "; it must fit float32");
  return static_cast<float>(value);
}

// The codes and scales of a packed output of `shape`, which `params.out` then views.
std::tuple<Tensor, Tensor> packed_output(LinearParams& params, const Tensor& w, Integers shape,
                                         Format format, const OptionalTensor& global_scale) {
  const FormatInfo& traits = info(format);
  STD_TORCH_CHECK(is_packed_output(format), "out_format is ", traits.name,
                  "; it must be nvfp4, mxfp4, mxfp8 or a dense format");
  STD_TORCH_CHECK(params.n() % traits.block == 0, "the output has N = ", params.n(), "; ",
                  traits.name, " needs a multiple of ", traits.block);
  if (global_scale) check_same_device(*global_scale, "out_global_scale", w, "w");
  shape.back() = params.n() * traits.code_bits / 8;
  const Tensor codes = new_tensor(w, shape, ScalarType::Byte);
  shape.back() = params.n() / traits.block;
  const Tensor scales = new_tensor(w, shape, ScalarType::Byte);
  params.out = checked_matrix({"out", format, codes, scales, global_scale, "_global_scale"});
  return {codes, scales};
}

void run_on_cpu(LinearParams& params, const Tensor& x_values, bool fp8_activations,
                Invariance invariance) {
  const cpu::Threads threads = cpu_threads();
  const bool invariant = invariance != Invariance::kNone;
  if (!fp8_activations) {
    multiply_on_cpu(params, invariant);
    return;
  }
  const Matrix x = params.x;
  const Tensor codes = new_tensor(x_values, {x.batches, x.rows, x.columns}, ScalarType::Byte);
  const Tensor scales = new_tensor(x_values, {x.batches, x.rows, 1}, ScalarType::Float);
  params.x = checked_matrix({"x", Format::kFp8, codes, {}, scales});
  cpu::global_scale(x, global_range(Format::kFp8), true,
                    static_cast<float*>(scales.mutable_data_ptr()), threads);
  cpu::quantize(x, params.x, Recipe::kAmax, threads);
  multiply_on_cpu(params, invariant);
}

// Fills params.out, which must not be empty.
void run(LinearParams& params, const Tensor& x_codes, const OptionalTensor& w_scales,
         bool fp8_activations, const std::optional<Integers>& plan, Invariance invariance) {
  if (x_codes.is_cuda()) {
    run_on_gpu(params, x_codes, w_scales, fp8_activations, plan, invariance);
    return;
  }
  STD_TORCH_CHECK(!plan, "plan names a GPU kernel, but the operands are on the CPU");
  if (!is_packed_output(params.out.format)) {
    run_on_cpu(params, x_codes, fp8_activations, invariance);
    return;
  }
  const Matrix out = params.out;
  const Tensor values =
      new_tensor(x_codes, {out.batches, out.rows, out.columns}, ScalarType::Float);
  params.out = fresh_matrix(values, Format::kFp32, out.batches, out.rows, out.columns);
  run_on_cpu(params, x_codes, fp8_activations, invariance);
  cpu::quantize(params.out, out, output_recipe(out.format), cpu_threads());
}

Tensor linear(Tensor x_codes, OptionalTensor x_scales, OptionalTensor x_global_scale,
              int64_t x_format, Tensor w_codes, OptionalTensor w_scales,
              OptionalTensor w_global_scale, int64_t w_format, OptionalTensor bias,
              int64_t out_format_id, const std::optional<Integers>& plan, bool transposed,
              bool fp8_activations, int64_t invariance_id) {
  const Invariance invariance = checked_invariance(invariance_id);
  Integers shape = x_codes.sizes().vec();
  Operand x{"x", checked_format(x_format), std::move(x_codes), std::move(x_scales),
            std::move(x_global_scale)};
  const Operand w{"w", checked_format(w_format), std::move(w_codes), std::move(w_scales),
                  std::move(w_global_scale)};
  LinearParams params = checked_operands(x, w, transposed, fp8_activations);
  if (bias) params.bias = checked_bias(*bias, w.codes, params.n());
  const Format out_format = checked_dense_output(out_format_id);

  shape.back() = params.n();
  Tensor out = new_tensor(x.codes, shape, dense_dtype(out_format));
  if (out.numel() == 0) return out;
  params.out = fresh_matrix(out, out_format, params.w.batches, params.x.rows, params.n());
  run(params, x.codes, w.scales, fp8_activations, plan, invariance);
  return out;
}

// Returns the codes and scales of a packed output, or dense values and an empty tensor.
std::tuple<Tensor, Tensor> matmul(Tensor x_codes, OptionalTensor x_scales,
                                  OptionalTensor x_global_scale, int64_t x_format, Tensor w_codes,
                                  OptionalTensor w_scales, OptionalTensor w_global_scale,
                                  int64_t w_format, OptionalTensor bias, OptionalTensor c,
                                  double alpha, double beta, int64_t out_format_id,
                                  const OptionalTensor& out_global_scale, bool transposed,
                                  const std::optional<Integers>& plan, int64_t invariance_id) {
  const Invariance invariance = checked_invariance(invariance_id);
  Integers shape = x_codes.sizes().vec();
  Operand x{"x", checked_format(x_format), std::move(x_codes), std::move(x_scales),
            std::move(x_global_scale)};
  const Operand w{"w", checked_format(w_format), std::move(w_codes), std::move(w_scales),
                  std::move(w_global_scale)};
  STD_TORCH_CHECK(x.codes.dim() == w.codes.dim(), "x has shape ", to_text(shape),
                  " and w has shape ", to_text(w.codes.sizes()),
                  "; both must be matrices, or both batches of them");
  LinearParams params = checked_operands(x, w, transposed, false);
  shape.back() = params.n();
  if (bias) params.bias = checked_bias(*bias, w.codes, params.n());
  if (c) params.c = checked_c(*c, w.codes, shape);
  params.alpha = checked_factor(alpha, "alpha");
  params.beta = checked_factor(beta, "beta");
  if (beta == 0) params.c = {};  // as in torch.addmm, NaN and Inf in c then have no effect

  const Format out_format = checked_format(out_format_id);
  const auto dense_output = [&]() -> std::tuple<Tensor, Tensor> {
    STD_TORCH_CHECK(!out_global_scale, "out_global_scale is given, but out_format is ",
                    info(out_format).name, "; only a packed output has a global scale");
    const Tensor values = new_tensor(w.codes, shape, dense_dtype(out_format));
    params.out = fresh_matrix(values, out_format, params.w.batches, params.x.rows, params.n());
    return {values, new_tensor(w.codes, {0}, ScalarType::Byte)};
  };
  auto out = info(out_format).dense()
                 ? dense_output()
                 : packed_output(params, w.codes, shape, out_format, out_global_scale);
  if (std::get<0>(out).numel() > 0) run(params, x.codes, w.scales, false, plan, invariance);
  return out;
}

PlannerFields planner_input(Tensor x_codes, OptionalTensor x_scales, OptionalTensor x_global_scale,
                            int64_t x_format, Tensor w_codes, OptionalTensor w_scales,
                            OptionalTensor w_global_scale, int64_t w_format, OptionalTensor bias,
                            bool transposed, bool fp8_activations) {
  Operand x{"x", checked_format(x_format), std::move(x_codes), std::move(x_scales),
            std::move(x_global_scale)};
  const Operand w{"w", checked_format(w_format), std::move(w_codes), std::move(w_scales),
                  std::move(w_global_scale)};
  const Problem p =
      problem_of(checked_operands(x, w, transposed, fp8_activations), fp8_activations);
  if (bias) checked_bias(*bias, w.codes, p.n);
  return planner_fields(p, w.codes);
}

void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("_linear", MXMM_BOX(linear));
  library.impl("_linear_forward", MXMM_BOX(linear));
  library.impl("_matmul", MXMM_BOX(matmul));
  library.impl("_matmul_forward", MXMM_BOX(matmul));
  library.impl("_planner_input", MXMM_BOX(planner_input));
}

}  // namespace

void check_sums_match(const LinearParams& params) {
  const int64_t w_k = params.transposed ? params.w.rows : params.w.columns;
  STD_TORCH_CHECK(params.k() == w_k, "x has K = ", params.k(), " but w has K = ", w_k,
                  "; the dimensions that are summed over must match");
}

Format checked_dense_output(int64_t id) {
  const Format format = checked_format(id);
  STD_TORCH_CHECK(info(format).dense(), "the output format is ", info(format).name,
                  "; it must be bf16, fp16 or fp32");
  return format;
}

Invariance checked_invariance(int64_t id) {
  STD_TORCH_CHECK(id >= 0 && id <= static_cast<int64_t>(Invariance::kRowsAndColumns),
                  "invariance is ", id, "; it must be 0, 1 or 2");
  return static_cast<Invariance>(id);
}

PlannerFields planner_fields(const Problem& problem, const Tensor& operand) {
  const Device d = operand.is_cuda() ? device_for(CudaScope(operand).queue(), problem) : Device{};
  const auto id = [](auto value) { return static_cast<int64_t>(value); };
  return {{id(problem.x_format), id(problem.w_format), problem.batches, problem.m, problem.n,
           problem.k, id(problem.w_aligned), id(problem.scales_aligned), id(problem.transposed),
           id(problem.w_row_scales), id(problem.quantizes_x), id(problem.grouped)},
          {d.arch, d.sms, d.shared_bytes, d.shared_bytes_per_sm, id(d.has_wgmma),
           id(d.block_scaled_mma), d.idle_sms, d.largest_cluster}};
}

#define MXMM_OPERANDS                                                            \
  "Tensor x, Tensor? x_scales, Tensor? x_global_scale, int x_format, Tensor w, " \
  "Tensor? w_scales, Tensor? w_global_scale, int w_format, Tensor? bias"
#define MXMM_FLAGS "bool transposed=False, bool fp8_activations=False"
#define MXMM_LINEAR \
  "(" MXMM_OPERANDS ", int out_format, int[]? plan, " MXMM_FLAGS ", int invariance=0) -> Tensor"
#define MXMM_MATMUL                                        \
  "(" MXMM_OPERANDS                                        \
  ", Tensor? c, float alpha, float beta, int out_format, " \
  "Tensor? out_global_scale, bool transposed, int[]? plan, int invariance=0) -> (Tensor, Tensor)"

// Saved programs hold calls to these ops, so a new argument goes last and has a default.
STABLE_TORCH_LIBRARY_FRAGMENT(mxmm, library) {
  // Python gives _linear and _matmul a backward, which costs host time even where no gradient is
  // wanted.
  library.def("_linear" MXMM_LINEAR);
  library.def("_linear_forward" MXMM_LINEAR);
  library.def("_matmul" MXMM_MATMUL);
  library.def("_matmul_forward" MXMM_MATMUL);
  library.def("_planner_input(" MXMM_OPERANDS ", " MXMM_FLAGS ") -> (int[], int[])");
}

STABLE_TORCH_LIBRARY_IMPL(mxmm, CPU, library) { register_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(mxmm, CUDA, library) { register_kernels(library); }

}  // namespace mxmm::ops
