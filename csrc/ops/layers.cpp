// Whole layers as ops without a gradient. They give the bits of the ops for their steps in turn,
// but a step goes into a neighbouring launch where one can take it: the product's, or one that
// quantises its x. Every product is checked and planned before anything runs.
#include <torch/csrc/stable/library.h>

#include <optional>
#include <utility>

#include "ops/context.h"
#include "ops/cpu_linear.h"
#include "ops/memory.h"
#include "ops/product.h"
#include "ops/steps.h"

namespace mxmm::ops {
namespace {

using cuda::RowFeed;
using Forced = std::optional<Integers>;

// What the products of one call share.
class Call {
 public:
  // `x` must outlive it.
  Call(const Tensor& x, bool fp8, bool only_if_faster, bool fast_accum, int64_t invariance)
      : x(x),
        format(dense_format(x.scalar_type(), "x")),
        invariance(checked_invariance(invariance)),
        fp8{fp8, only_if_faster && this->invariance == Invariance::kNone, fast_accum} {
    if (x.is_cuda()) scope_.emplace(x);
  }

  const cuda::Queue* queue() const { return scope_ ? &scope_->queue() : nullptr; }

  const Tensor& x;
  const Format format;
  const Invariance invariance;
  const Fp8Activations fp8;

 private:
  std::optional<CudaScope> scope_;
};

// What passes from one step to the next.
struct Rows {
  Tensor memory;
  Matrix matrix;

  Rows(const Call& call, int64_t rows, int64_t columns)
      : memory(new_tensor(call.x, {rows, columns})),
        matrix(fresh_matrix(memory, call.format, 1, rows, columns)) {}
};

struct Weight {
  Operand operand;
  OptionalTensor bias;
  const char* bias_name;
  Forced plan;
};

// One of a layer's products, with `rows` of `columns` on the left.
class Multiplier {
 public:
  Multiplier(const Call& call, Weight weight, int64_t rows, int64_t columns, bool grouped)
      : call_(call), weight_(std::move(weight)) {
    const Operand& w = weight_.operand;
    check_same_device(w.codes, w.name, call.x, "x");
    STD_TORCH_CHECK(w.codes.dim() == (grouped ? 3 : 2), w.name, " has shape ",
                    to_text(w.codes.sizes()), "; it must be ", grouped ? "[E, N, K]" : "[N, K]");
    params_.w = checked_matrix(w);
    STD_TORCH_CHECK(columns == params_.w.columns, "x has K = ", columns, " but ", w.name,
                    " has K = ", params_.w.columns,
                    "; the dimensions that are summed over must match");
    const int64_t bytes = info(call.format).code_bits / 8;
    params_.x = {call.format, 1, rows, columns, {nullptr, 0, columns * bytes, bytes}, {}, {}};
    if (weight_.bias) {
      params_.bias = (grouped ? checked_biases : checked_bias)(*weight_.bias, weight_.bias_name,
                                                               w.codes, outputs());
    }
    STD_TORCH_CHECK(!weight_.plan || call.queue() != nullptr,
                    "plan names a GPU kernel, but the operands are on the CPU");
    if (call.queue() == nullptr || !has_work()) return;
    Problem problem = problem_of(params_);
    problem.grouped = grouped;
    course_ = plan_on_gpu(problem, *call.queue(), call.fp8, weight_.plan, call.invariance);
  }

  int64_t outputs() const { return params_.n(); }
  int64_t experts() const { return params_.w.batches; }

  // `residual` has the output's `shape`, and must outlive the launch.
  void add(Tensor& residual, const Integers& shape) {
    params_.c = checked_c(residual, "residual", weight_.operand.codes, shape);
    params_.beta = 1;
  }

  void group_by(const View& offsets) { params_.offsets = offsets; }

  // Each row is then a group of its own.
  void group_by(const LoneRoutes& lone) {
    params_.offsets = lone.routes.ids;
    fusion_.lone = lone;
  }

  bool fuses() const { return is_direct() && mxmm::fuses(course_.problem, course_.plan); }

  // Whether one launch would quantise all of x, and nothing else would read it.
  bool quantizes() const {
    return course_.problem.quantizes_x && (!course_.detour || course_.detour->way == Way::kFold);
  }

  void run(const RowFeed& x, Matrix out) {
    if (!has_work()) return;
    const RowFeed* feed = nullptr;
    std::optional<Rows> written;
    if (!x.norm && !x.activation && x.rows == nullptr) {
      params_.x = x.from;
    } else if (takes_feed(x)) {
      feed = &x;
    } else if (x.norm && is_direct() &&
               fuses_norm(course_.problem, course_.device, course_.plan, *x.norm)) {
      params_.x = x.from;
      fusion_.norm = x.norm;
    } else {
      params_.x = written.emplace(call_, params_.x.rows, params_.k()).matrix;
      write_rows(call_.x, x, params_.x);
    }
    out.codes.batch_stride = params_.x.codes.batch_stride = 0;  // groups share one matrix
    params_.out = out;
    if (call_.queue() != nullptr) {
      run_on_gpu({*call_.queue(), course_.device, call_.x, weight_.operand.scales, feed, &fusion_},
                 params_, course_);
    } else {
      run_on_cpu(params_, call_.x, call_.fp8, call_.invariance);
    }
  }

  // Runs it, and returns what the next product is to take: the activation's values, or their
  // inputs.
  RowFeed run_before(const Activation& activation, const RowFeed& x, std::optional<Rows>& result) {
    const bool takes =
        is_direct() && fuses_activation(course_.problem, course_.plan, params_.w, activation);
    if (takes) fusion_.activation = activation;
    result.emplace(call_, params_.x.rows, outputs() >> (takes ? activation.inputs_log2() : 0));
    run(x, result->matrix);
    return {result->matrix, {}, takes ? std::nullopt : std::optional(activation)};
  }

 private:
  bool has_work() const { return params_.x.rows > 0 && outputs() > 0 && experts() > 0; }
  bool is_direct() const { return call_.queue() != nullptr && has_work() && !course_.detour; }

  bool takes_feed([[maybe_unused]] const RowFeed& x) const {
    if constexpr (kWithCuda) return quantizes() && cuda::can_feed(course_.device, x);
    return false;
  }

  const Call& call_;
  Weight weight_;
  LinearParams params_;
  Course course_;  // on a GPU, if there is work
  Fusion fusion_;
};

// Joins x's leading dimensions, in its own handle.
RowFeed first_input(Tensor& x, const OptionalTensor& norm_weight, double norm_eps) {
  RowFeed feed{joined_rows(x, "x")};
  if (norm_weight) feed.norm = checked_norm(*norm_weight, norm_eps, x, feed.from);
  return feed;
}

// The op's result, with x's leading dimensions.
struct Result {
  Tensor tensor;
  Matrix matrix;

  Result(const Call& call, Integers shape, int64_t format, int64_t rows, Multiplier& last,
         OptionalTensor& residual) {
    const Format out = checked_format(format);
    STD_TORCH_CHECK(info(out).dense(), "out_format is ", info(out).name, "; it must be dense");
    shape.back() = last.outputs();
    if (residual) last.add(*residual, shape);
    tensor = new_tensor(call.x, shape, dense_dtype(out));
    matrix = fresh_matrix(tensor, out, 1, rows, last.outputs());
  }
};

Weight weight_of(const char* name, const char* bias_name, Tensor& codes, OptionalTensor& scales,
                 OptionalTensor& global_scale, int64_t format, OptionalTensor& bias, Forced& plan) {
  return {
      {name, checked_format(format), std::move(codes), std::move(scales), std::move(global_scale)},
      std::move(bias),
      bias_name,
      std::move(plan)};
}

Tensor fused_linear(Tensor x, Tensor w, OptionalTensor w_scales, OptionalTensor w_global_scale,
                    int64_t w_format, OptionalTensor bias, OptionalTensor residual,
                    const OptionalTensor& norm_weight, double norm_eps, int64_t out_format,
                    bool fp8, bool only_if_faster, bool fast_accum, int64_t invariance,
                    Forced plan) {
  check_same_device(x, "x", w, "w");
  Integers shape = x.sizes().vec();
  const RowFeed input = first_input(x, norm_weight, norm_eps);
  const Call call(x, fp8, only_if_faster, fast_accum, invariance);
  const int64_t rows = input.from.rows;
  Multiplier product(call,
                     weight_of("w", "bias", w, w_scales, w_global_scale, w_format, bias, plan),
                     rows, input.from.columns, false);
  const Result out(call, std::move(shape), out_format, rows, product, residual);
  product.run(input, out.matrix);
  return out.tensor;
}

// The two products of a layer.
struct Products {
  Multiplier first, second;

  Products(const Call& call, Weight gate_up, Weight down, const Activation& activation,
           int64_t rows, int64_t columns, bool grouped)
      : first(call, std::move(gate_up), rows, columns, grouped),
        second(call, std::move(down), rows, checked_outputs(activation, first.outputs()), grouped) {
    STD_TORCH_CHECK(first.experts() == second.experts(), "gate_up has ", first.experts(),
                    " experts but down has ", second.experts());
  }
};

Tensor mlp(Tensor x, Tensor gate_up, OptionalTensor gate_up_scales,
           OptionalTensor gate_up_global_scale, int64_t gate_up_format, OptionalTensor gate_up_bias,
           Tensor down, OptionalTensor down_scales, OptionalTensor down_global_scale,
           int64_t down_format, OptionalTensor down_bias, int64_t function, int64_t gates,
           double slope, std::optional<double> limit, bool limit_after, double up_offset,
           OptionalTensor residual, const OptionalTensor& norm_weight, double norm_eps,
           int64_t out_format, bool fp8, bool only_if_faster, bool fast_accum, int64_t invariance,
           Forced gate_up_plan, Forced down_plan) {
  check_same_device(x, "x", gate_up, "gate_up");
  const Activation activation =
      checked_activation(function, gates, slope, limit, limit_after, up_offset);
  Integers shape = x.sizes().vec();
  const RowFeed input = first_input(x, norm_weight, norm_eps);
  const Call call(x, fp8, only_if_faster, fast_accum, invariance);
  auto [first, second] =
      Products(call,
               weight_of("gate_up", "gate_up_bias", gate_up, gate_up_scales, gate_up_global_scale,
                         gate_up_format, gate_up_bias, gate_up_plan),
               weight_of("down", "down_bias", down, down_scales, down_global_scale, down_format,
                         down_bias, down_plan),
               activation, input.from.rows, input.from.columns, false);
  const Result out(call, std::move(shape), out_format, input.from.rows, second, residual);
  std::optional<Rows> inner;
  second.run(first.run_before(activation, input, inner), out.matrix);
  return out.tensor;
}

// Tells both products their groups, and returns the first one's input.
RowFeed grouped_input(Products& products, const Routes& routes, const Matrix& x,
                      const Sorted& sorted, bool is_lone) {
  auto* rows = static_cast<int32_t*>(sorted.rows.mutable_data_ptr());
  if (is_lone) {
    products.first.group_by(LoneRoutes{routes, rows});
    products.second.group_by(LoneRoutes{routes});
    Matrix repeated = x;
    repeated.rows = routes.count();
    repeated.codes.row_stride = 0;
    return {repeated};
  }
  sorted.write(routes, x);
  const View offsets = checked_view(sorted.offsets, "offsets");
  products.first.group_by(offsets);
  products.second.group_by(offsets);
  if (products.first.quantizes()) return {x, {}, {}, rows, routes.top_k};
  return {fresh_matrix(sorted.x, x.format, 1, routes.count(), x.columns)};
}

Tensor moe(const Tensor& x, Tensor gate_up, OptionalTensor gate_up_scales,
           OptionalTensor gate_up_global_scale, int64_t gate_up_format, OptionalTensor gate_up_bias,
           Tensor down, OptionalTensor down_scales, OptionalTensor down_global_scale,
           int64_t down_format, OptionalTensor down_bias, int64_t function, int64_t gates,
           double slope, std::optional<double> limit, bool limit_after, double up_offset,
           const Tensor& expert_ids, const Tensor& expert_weights, bool fp8, bool only_if_faster,
           bool fast_accum, int64_t invariance, Forced gate_up_plan, Forced down_plan) {
  check_same_device(x, "x", gate_up, "gate_up");
  check_same_device(expert_weights, "expert_weights", x, "x");
  const Activation activation =
      checked_activation(function, gates, slope, limit, limit_after, up_offset);
  const Matrix tokens = dense_rows(x, "x");
  const Routes routes = checked_routes(expert_ids, x, gate_up.dim() == 3 ? gate_up.size(0) : 0);
  STD_TORCH_CHECK(expert_weights.sizes().equals(expert_ids.sizes()), "expert_weights has shape ",
                  to_text(expert_weights.sizes()), "; it must have that of expert_ids, ",
                  to_text(expert_ids.sizes()));
  const Matrix weights = dense_rows(expert_weights, "expert_weights");
  const Call call(x, fp8, only_if_faster, fast_accum, invariance);
  Products products(call,
                    weight_of("gate_up", "gate_up_bias", gate_up, gate_up_scales,
                              gate_up_global_scale, gate_up_format, gate_up_bias, gate_up_plan),
                    weight_of("down", "down_bias", down, down_scales, down_global_scale,
                              down_format, down_bias, down_plan),
                    activation, routes.count(), tokens.columns, true);
  auto& [first, second] = products;

  // With more routes than experts, the grid would not have a tile for each.
  const bool is_lone =
      routes.tokens == 1 && routes.top_k <= routes.experts && first.fuses() && second.fuses();
  Sorted sorted(x, routes, is_lone || first.quantizes() ? 0 : tokens.columns);
  std::optional<Rows> inner;
  const RowFeed middle =
      first.run_before(activation, grouped_input(products, routes, tokens, sorted, is_lone), inner);
  sorted.x = Tensor();  // the second product's output can take its memory
  const Rows y(call, routes.count(), second.outputs());
  second.run(middle, y.matrix);
  inner.reset();
  return summed_routes(x, {y.matrix, checked_view(sorted.rows, "rows"), weights});
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("_fused_linear", MXMM_BOX(fused_linear));
  library.impl("_mlp", MXMM_BOX(mlp));
  library.impl("_moe", MXMM_BOX(moe));
}

}  // namespace

#define MXMM_WEIGHT(w) \
  "Tensor " w ", Tensor? " w "_scales, Tensor? " w "_global_scale, int " w "_format, "
#define MXMM_LAYER                                                           \
  "(Tensor x, " MXMM_WEIGHT("gate_up") "Tensor? gate_up_bias, " MXMM_WEIGHT( \
      "down") "Tensor? down_bias, " MXMM_ACTIVATION ", "
#define MXMM_TERMS "Tensor? residual, Tensor? norm_weight, float norm_eps, int out_format, "
#define MXMM_SETTINGS \
  "bool fp8=False, bool only_if_faster=False, bool fast_accum=False, int invariance=0, "
#define MXMM_PLANS "int[]? gate_up_plan=None, int[]? down_plan=None) -> Tensor"

// No saved program holds these.
STABLE_TORCH_LIBRARY_FRAGMENT(mxmm, library) {
  library.def("_fused_linear(Tensor x, " MXMM_WEIGHT("w") "Tensor? bias, " MXMM_TERMS MXMM_SETTINGS
                                                          "int[]? plan=None) -> Tensor");
  library.def("_mlp" MXMM_LAYER MXMM_TERMS MXMM_SETTINGS MXMM_PLANS);
  library.def("_moe" MXMM_LAYER
              "Tensor expert_ids, Tensor expert_weights, " MXMM_SETTINGS MXMM_PLANS);
}

STABLE_TORCH_LIBRARY_IMPL(mxmm, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(mxmm, CUDA, library) { implement(library); }

}  // namespace mxmm::ops
