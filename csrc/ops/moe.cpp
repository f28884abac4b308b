// The ops round the two products of an expert layer: checks, then the CPU back end or a kernel.
#include "cpu/moe.h"

#include <torch/csrc/stable/library.h>

#include <optional>
#include <tuple>

#include "kernels/moe/moe.h"
#include "ops/context.h"
#include "ops/memory.h"
#include "ops/operand.h"

namespace mxmm::ops {
namespace {

void check_is_matrix(const Tensor& tensor, const char* name) {
  STD_TORCH_CHECK(tensor.dim() == 2, name, " has shape ", to_text(tensor.sizes()),
                  "; it must have 2 dimensions");
}

Matrix dense_rows(const Tensor& tensor, const char* name) {
  check_is_matrix(tensor, name);
  return dense_matrix(tensor, name);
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

// Returns the fields of SortedRoutes.
std::tuple<Tensor, Tensor, Tensor> sort_routes(const Tensor& x, const Tensor& expert_ids,
                                               int64_t experts) {
  const Matrix in = dense_rows(x, "x");
  const Routes routes = checked_routes(expert_ids, x, experts);
  Tensor sorted = new_tensor(x, {routes.count(), in.columns});
  Tensor offsets = new_tensor(x, {experts}, ScalarType::Int);
  Tensor rows = new_tensor(x, expert_ids.sizes(), ScalarType::Int);
  const SortedRoutes out{fresh_matrix(sorted, in.format, 1, routes.count(), in.columns).codes,
                         static_cast<int32_t*>(offsets.mutable_data_ptr()),
                         static_cast<int32_t*>(rows.mutable_data_ptr())};
  if (x.is_cuda()) {
    const CudaScope scope(x);
    if constexpr (kWithCuda) {
      const int64_t words = cuda::sort_workspace(routes);
      OptionalTensor workspace;
      if (words > 0) workspace = new_tensor(x, {words}, ScalarType::Int);
      cuda::sort_routes(
          scope.queue(), routes, in, out,
          static_cast<uint32_t*>(workspace ? workspace->mutable_data_ptr() : nullptr));
    }
  } else {
    cpu::sort_routes(routes, in, out, cpu_threads());
  }
  return {sorted, offsets, rows};
}

Tensor gate(const Tensor& gate_up, bool gpt_oss) {
  const Matrix in = dense_rows(gate_up, "gate_up");
  STD_TORCH_CHECK(in.columns % 2 == 0, "gate_up has ", in.columns,
                  " columns; gates and ups come in pairs, so it needs an even number");
  const Gating kind = gpt_oss ? Gating::kGptOss : Gating::kSwiglu;
  Tensor result = new_tensor(gate_up, {in.rows, in.columns / 2});
  const Matrix out = fresh_matrix(result, in.format, 1, in.rows, in.columns / 2);
  if (gate_up.is_cuda()) {
    const CudaScope scope(gate_up);
    if constexpr (kWithCuda) cuda::gate(scope.queue(), in, kind, out);
  } else {
    cpu::gate(in, kind, out, cpu_threads());
  }
  return result;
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
  const RouteSum sum{dense_rows(y, "y"), checked_view(rows, "rows"), weights};
  Tensor result = new_tensor(y, {weights.rows, sum.y.columns});
  const Matrix out = fresh_matrix(result, sum.y.format, 1, weights.rows, sum.y.columns);
  if (y.is_cuda()) {
    const CudaScope scope(y);
    if constexpr (kWithCuda) cuda::sum_routes(scope.queue(), sum, out);
  } else {
    cpu::sum_routes(sum, out, cpu_threads());
  }
  return result;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("_sort_routes", MXMM_BOX(sort_routes));
  library.impl("_gate", MXMM_BOX(gate));
  library.impl("_sum_routes", MXMM_BOX(sum_routes));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mxmm, library) {
  library.def("_sort_routes(Tensor x, Tensor expert_ids, int experts) -> (Tensor, Tensor, Tensor)");
  library.def("_gate(Tensor gate_up, bool gpt_oss) -> Tensor");
  library.def("_sum_routes(Tensor y, Tensor rows, Tensor expert_weights) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(mxmm, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(mxmm, CUDA, library) { implement(library); }

}  // namespace mxmm::ops
