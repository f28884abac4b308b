#include "ops/steps.h"

#include <torch/csrc/stable/library.h>

#include <cmath>
#include <limits>
#include <tuple>
#include <vector>

#include "cpu/layer.h"
#include "kernels/layer/layer.h"
#include "ops/context.h"
#include "ops/memory.h"

namespace mxmm::ops {
namespace {

void check_is_matrix(const Tensor& tensor, const char* name) {
  STD_TORCH_CHECK(tensor.dim() == 2, name, " has shape ", to_text(tensor.sizes()),
                  "; it must have 2 dimensions");
}

float checked_number(double value, const char* name) {
  STD_TORCH_CHECK(std::abs(value) <= std::numeric_limits<float>::max(), name, " is ", value,
                  "; it must be finite in float32");
  return static_cast<float>(value);
}

// With the leading dimensions of x.
Tensor written(const Tensor& x, const cuda::RowFeed& feed, int64_t columns) {
  std::vector<int64_t> shape = x.sizes().vec();
  shape.back() = columns;
  Tensor result = new_tensor(x, shape);
  write_rows(x, feed, fresh_matrix(result, feed.from.format, 1, feed.from.rows, columns));
  return result;
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  check_same_device(weight, "norm_weight", x, "x");
  Tensor rows = x;
  const Matrix in = joined_rows(rows, "x");
  return written(x, {in, checked_norm(weight, eps, x, in)}, in.columns);
}

Tensor activate(const Tensor& gate_up, int64_t function, int64_t gates, double slope,
                std::optional<double> limit, bool limit_after, double up_offset) {
  const Activation activation =
      checked_activation(function, gates, slope, limit, limit_after, up_offset);
  Tensor rows = gate_up;
  const Matrix in = joined_rows(rows, "gate_up");
  return written(gate_up, {in, {}, activation}, checked_outputs(activation, in.columns));
}

std::tuple<Tensor, Tensor, Tensor> sort_routes(const Tensor& x, const Tensor& expert_ids,
                                               int64_t experts) {
  const Matrix in = dense_rows(x, "x");
  const Routes routes = checked_routes(expert_ids, x, experts);
  const Sorted sorted(x, routes, in.columns);
  sorted.write(routes, in);
  return {sorted.x, sorted.offsets, sorted.rows};
}

Tensor sum_routes(const Tensor& y, const Tensor& rows, const Tensor& expert_weights) {
  const Matrix weights = dense_rows(expert_weights, "expert_weights");
  check_same_device(rows, "rows", y, "y");
  check_same_device(expert_weights, "expert_weights", y, "y");
  STD_TORCH_CHECK(rows.scalar_type() == ScalarType::Int, "rows is ", rows.scalar_type(),
                  "; it must be int32");
  STD_TORCH_CHECK(rows.sizes().equals(expert_weights.sizes()), "rows has shape ",
                  to_text(rows.sizes()), "; it must have that of expert_weights, ",
                  to_text(expert_weights.sizes()));
  return summed_routes(y, {dense_rows(y, "y"), checked_view(rows, "rows"), weights});
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("_rms_norm", MXMM_BOX(rms_norm));
  library.impl("_activate", MXMM_BOX(activate));
  library.impl("_sort_routes", MXMM_BOX(sort_routes));
  library.impl("_sum_routes", MXMM_BOX(sum_routes));
}

}  // namespace

Activation checked_activation(int64_t function, int64_t gates, double slope,
                              std::optional<double> limit, bool limit_after, double up_offset) {
  STD_TORCH_CHECK(function >= 0 && function < kFunctionCount, "function is ", function,
                  "; it must be from 0 to ", kFunctionCount - 1);
  STD_TORCH_CHECK(gates >= 0 && gates < kGatesCount, "gates is ", gates, "; it must be from 0 to ",
                  kGatesCount - 1);
  Activation activation{static_cast<Function>(function), static_cast<Gates>(gates),
                        checked_number(slope, "slope")};
  if (limit) {
    const float most = checked_number(*limit, "limit");
    (limit_after ? activation.value_limit : activation.gate_limit) = most;
    if (activation.gates != Gates::kAll) activation.up_limit = most;
  }
  if (up_offset != 0) activation.up_offset = checked_number(up_offset, "up_offset");
  return activation;
}

int64_t checked_outputs(const Activation& activation, int64_t inputs) {
  STD_TORCH_CHECK(activation.gates == Gates::kAll || inputs % 2 == 0, "gate_up has ", inputs,
                  " outputs; gates and ups come in pairs, so it needs an even number");
  return inputs >> activation.inputs_log2();
}

Norm checked_norm(const Tensor& weight, double eps, const Tensor& x, const Matrix& rows) {
  check_same_device(weight, "norm_weight", x, "x");
  STD_TORCH_CHECK(weight.dim() == 1 && weight.size(0) == rows.columns, "norm_weight has shape ",
                  to_text(weight.sizes()), "; it must be [", rows.columns,
                  "], one value for each column of x");
  return {dense_matrix(weight, "norm_weight"), checked_number(eps, "norm_eps")};
}

Matrix dense_rows(const Tensor& tensor, const char* name) {
  check_is_matrix(tensor, name);
  return dense_matrix(tensor, name);
}

Matrix joined_rows(Tensor& tensor, const char* name) {
  const Format format = dense_format(tensor.scalar_type(), name);
  if (tensor.dim() > 2) tensor = as_rows(tensor, name);
  return checked_matrix({name, format, tensor, {}, {}});
}

void write_rows(const Tensor& like, const cuda::RowFeed& feed, const Matrix& out) {
  if (!like.is_cuda()) {
    if (feed.norm) cpu::rms_norm(feed.from, *feed.norm, out, cpu_threads());
    if (feed.activation) cpu::activate(feed.from, *feed.activation, out, cpu_threads());
    return;
  }
  const CudaScope scope(like);
  if constexpr (kWithCuda) {
    if (feed.norm) cuda::rms_norm(scope.queue(), feed.from, *feed.norm, out);
    if (feed.activation) cuda::activate(scope.queue(), feed.from, *feed.activation, out);
  }
}

Routes checked_routes(const Tensor& ids, const Tensor& x, int64_t experts) {
  check_is_matrix(ids, "expert_ids");
  check_same_device(ids, "expert_ids", x, "x");
  const ScalarType dtype = ids.scalar_type();
  STD_TORCH_CHECK(dtype == ScalarType::Int || dtype == ScalarType::Long, "expert_ids is ", dtype,
                  "; it must be int32 or int64");
  STD_TORCH_CHECK(ids.size(0) == x.size(0), "expert_ids has shape ", to_text(ids.sizes()),
                  "; it needs a row for each of x's ", x.size(0), " tokens");
  STD_TORCH_CHECK(ids.numel() <= kMaxExtent && ids.size(1) <= kMaxExtent, "expert_ids has shape ",
                  to_text(ids.sizes()), "; it must hold at most ", kMaxExtent, " routes");
  STD_TORCH_CHECK(experts >= 0 && experts <= kMaxExtent, "experts is ", experts,
                  "; it must be from 0 to ", kMaxExtent);
  return {checked_view(ids, "expert_ids"), dtype == ScalarType::Long,
          static_cast<uint32_t>(ids.size(0)), static_cast<uint32_t>(ids.size(1)),
          static_cast<uint32_t>(experts)};
}

Sorted::Sorted(const Tensor& like, const Routes& routes, int64_t columns)
    : x(new_tensor(like, {routes.count(), columns})),
      offsets(new_tensor(like, {routes.experts}, ScalarType::Int)),
      rows(new_tensor(like, {routes.tokens, routes.top_k}, ScalarType::Int)) {}

void Sorted::write(const Routes& routes, Matrix in) const {
  in.columns = x.size(1);
  const SortedRoutes out{fresh_matrix(x, in.format, 1, routes.count(), x.size(1)).codes,
                         static_cast<int32_t*>(offsets.mutable_data_ptr()),
                         static_cast<int32_t*>(rows.mutable_data_ptr())};
  if (!x.is_cuda()) {
    cpu::sort_routes(routes, in, out, cpu_threads());
    return;
  }
  const CudaScope scope(x);
  if constexpr (kWithCuda) {
    const int64_t words = cuda::sort_workspace(routes);
    OptionalTensor workspace;
    if (words > 0) workspace = new_tensor(x, {words}, ScalarType::Int);
    cuda::sort_routes(scope.queue(), routes, in, out,
                      static_cast<uint32_t*>(workspace ? workspace->mutable_data_ptr() : nullptr));
  }
}

Tensor summed_routes(const Tensor& like, const RouteSum& sum) {
  Tensor result = new_tensor(like, {sum.weights.rows, sum.y.columns});
  const Matrix out = fresh_matrix(result, sum.y.format, 1, sum.weights.rows, sum.y.columns);
  if (like.is_cuda()) {
    const CudaScope scope(like);
    if constexpr (kWithCuda) cuda::sum_routes(scope.queue(), sum, out);
  } else {
    cpu::sum_routes(sum, out, cpu_threads());
  }
  return result;
}

STABLE_TORCH_LIBRARY_FRAGMENT(mxmm, library) {
  library.def("_rms_norm(Tensor x, Tensor weight, float eps) -> Tensor");
  library.def("_activate(Tensor gate_up, " MXMM_ACTIVATION ") -> Tensor");
  library.def("_sort_routes(Tensor x, Tensor expert_ids, int experts) -> (Tensor, Tensor, Tensor)");
  library.def("_sum_routes(Tensor y, Tensor rows, Tensor expert_weights) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(mxmm, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(mxmm, CUDA, library) { implement(library); }

}  // namespace mxmm::ops
