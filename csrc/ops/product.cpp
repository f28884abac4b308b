// The product op: checks, then the CPU back end or a planned kernel.
#include "ops/product.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <tuple>
#include <utility>

#include "cpu/quantize.h"
#include "ops/context.h"
#include "ops/cpu_linear.h"
#include "ops/memory.h"
#include "ops/native.h"
#include "ops/quantize.h"

namespace mxmm::ops {
namespace {

// Saved programs hold calls with these arguments, so a new one goes last and has a default. It also
// goes into `unboxed` below, and into Product here and in python/mxmm/_ops/arguments.py.
#define MXMM_ARGUMENTS                                                                      \
  "(Tensor x, Tensor? x_scales, Tensor? x_global_scale, int x_format, "                     \
  "Tensor w, Tensor? w_scales, Tensor? w_global_scale, int w_format, "                      \
  "Tensor? bias, int out_format, bool transposed=False, int? activations=None, "            \
  "int invariance=0, Tensor? offsets=None, Tensor? c=None, float alpha=1., float beta=1., " \
  "Tensor? out_global_scale=None, int[]? plan=None, bool only_if_faster=False, "            \
  "bool fast_accum=False)"

template <auto Body>
auto unboxed(Tensor x, OptionalTensor x_scales, OptionalTensor x_global_scale, int64_t x_format,
             Tensor w, OptionalTensor w_scales, OptionalTensor w_global_scale, int64_t w_format,
             OptionalTensor bias, int64_t out_format, bool transposed,
             std::optional<int64_t> activations, int64_t invariance, OptionalTensor offsets,
             OptionalTensor c, double alpha, double beta, OptionalTensor out_global_scale,
             std::optional<Integers> plan, bool only_if_faster, bool fast_accum) {
  Product product{
      {"x", checked_format(x_format), std::move(x), std::move(x_scales), std::move(x_global_scale)},
      {"w", checked_format(w_format), std::move(w), std::move(w_scales), std::move(w_global_scale)},
      std::move(bias),
      checked_format(out_format),
      transposed,
      activations ? std::optional(checked_format(*activations)) : std::nullopt,
      checked_invariance(invariance),
      std::move(offsets),
      std::move(c),
      alpha,
      beta,
      std::move(out_global_scale),
      std::move(plan),
      only_if_faster,
      fast_accum};
  return Body(product);
}

// Under batch invariance nothing may depend on the number of rows, so x is then always quantised.
bool may_keep_x(const Product& p) { return p.only_if_faster && p.invariance == Invariance::kNone; }

// Whether the back end quantises x itself, as a GPU's must: its layout depends on the plan.
bool back_end_quantizes(const Product& p) {
  return p.activations == Format::kFp8 && (!p.transposed || may_keep_x(p));
}

Fp8Activations fp8_activations(const Product& p) {
  return {back_end_quantizes(p), may_keep_x(p), p.fast_accum};
}

// Fills params.out, which must not be empty. `x` is the tensor that params.x views.
void launch(const Product& p, LinearParams& params, const Tensor& x) {
  if (x.is_cuda()) {
    const CudaScope scope(x);
    const Course course =
        plan_on_gpu(problem_of(params), scope.queue(), fp8_activations(p), p.plan, p.invariance);
    run_on_gpu({scope.queue(), course.device, x, p.w.scales}, params, course);
    return;
  }
  if (!is_packed_output(params.out.format)) {
    run_on_cpu(params, x, fp8_activations(p), p.invariance);
    return;
  }
  const Matrix out = params.out;
  const Tensor values = new_tensor(x, {out.batches, out.rows, out.columns}, ScalarType::Float);
  params.out = fresh_matrix(values, Format::kFp32, out.batches, out.rows, out.columns);
  run_on_cpu(params, x, fp8_activations(p), p.invariance);
  cpu::quantize(params.out, out, default_recipe(out.format), cpu_threads());
}

void run(const Product& p, LinearParams& params) {
  if (!p.activations || back_end_quantizes(p)) {
    launch(p, params, p.x.codes);
    return;
  }
  const Operand x = quantized_by_row(p.x.codes, *p.activations);
  params.x = checked_matrix(x);
  launch(p, params, x.codes);
}

using Results = std::tuple<Tensor, Tensor>;

Results packed_product(const Product& p, LinearParams& params, Integers& shape) {
  const Tensor& w = p.w.codes;
  const FormatInfo& format = info(p.out_format);
  shape.back() = params.n() * format.code_bits / 8;
  const Tensor codes = new_tensor(w, shape, ScalarType::Byte);
  shape.back() = params.n() / format.block;
  const Tensor scales = new_tensor(w, shape, ScalarType::Byte);
  const auto like_x = [&](const Tensor& t) { return t.dim() > w.dim() ? as_rows(t, "out") : t; };
  params.out = checked_matrix(
      {"out", p.out_format, like_x(codes), like_x(scales), p.out_global_scale, "_global_scale"});
  if (codes.numel() > 0) run(p, params);
  return {codes, scales};
}

// Returns the codes and scales of a packed output, or dense values and an undefined tensor, which
// Python sees as None. An empty one would cost an allocation.
Results product_forward(Product& p) {
  Integers shape;
  LinearParams params = checked(p, shape);
  if (!info(p.out_format).dense()) return packed_product(p, params, shape);

  static const Tensor none;
  Tensor out = new_tensor(p.x.codes, shape, dense_dtype(p.out_format));
  if (out.numel() == 0) return {out, none};
  if (params.w.batches == 0) return {torch::stable::zero_(out), none};  // no row has a group
  params.out = fresh_matrix(out, p.out_format, params.x.batches, params.x.rows, params.n());
  if (p.offsets) params.out.codes.batch_stride = 0;
  run(p, params);
  return {std::move(out), none};
}

// With an empty tensor for the undefined one, which AOTInductor cannot take from a saved program.
Results product(Product& p) {
  Results results = product_forward(p);
  Tensor& scales = std::get<1>(results);
  if (!scales.defined()) scales = new_tensor(p.w.codes, {0}, ScalarType::Byte);
  return results;
}

// What the planner would be told: the fields of Problem, and of the Device.
std::tuple<Integers, Integers> planner_fields(Product& p) {
  Integers shape;
  LinearParams params = checked(p, shape);
  if (p.activations && !back_end_quantizes(p)) params.x.format = row_format(*p.activations);
  std::optional<CudaScope> scope;
  if (p.w.codes.is_cuda()) scope.emplace(p.w.codes);
  const auto [problem, d] = planner_input(problem_of(params), scope ? &scope->queue() : nullptr,
                                          fp8_activations(p), p.invariance);
  const auto id = [](auto value) { return static_cast<int64_t>(value); };
  return {{id(problem.x_format), id(problem.w_format), problem.batches, problem.m, problem.n,
           problem.k, id(problem.w_aligned), id(problem.scales_aligned), id(problem.transposed),
           id(problem.w_row_scales), id(problem.quantizes_x), id(problem.grouped),
           id(problem.fast_accum), id(problem.w_contiguous)},
          {d.arch, d.sms, d.shared_bytes, d.shared_bytes_per_sm, id(d.has_wgmma),
           id(d.block_scaled_mma), d.idle_sms, d.largest_cluster}};
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("_product", MXMM_BOX(unboxed<product>));
  library.impl("_product_forward", MXMM_BOX(unboxed<product_forward>));
  library.impl("_planner_input", MXMM_BOX(unboxed<planner_fields>));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mxmm, library) {
  // The op has a second name that Python gives no backward, since one costs host time even where no
  // gradient is wanted, and the stable ABI cannot tell whether one is.
  library.def("_product" MXMM_ARGUMENTS " -> (Tensor, Tensor)");
  library.def("_product_forward" MXMM_ARGUMENTS " -> (Tensor, Tensor)");
  library.def("_planner_input" MXMM_ARGUMENTS " -> (int[], int[])");
}

STABLE_TORCH_LIBRARY_IMPL(mxmm, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(mxmm, CUDA, library) { implement(library); }

}  // namespace mxmm::ops
