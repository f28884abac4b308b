// The ops round the two products of an expert layer: checks, then the CPU back end or a kernel.
#include "cpu/moe.h"

#include <torch/csrc/stable/library.h>

#include <optional>
#include <tuple>
#include <utility>

#include "kernels/moe/moe.h"
#include "ops/context.h"
#include "ops/memory.h"
#include "ops/product.h"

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

// The fields of SortedRoutes, not yet written.
struct Sorted {
  Tensor x, offsets, rows;

  Sorted(const Tensor& like, const Routes& routes)
      : x(new_tensor(like, {routes.count(), like.size(1)})),
        offsets(new_tensor(like, {routes.experts}, ScalarType::Int)),
        rows(new_tensor(like, {routes.tokens, routes.top_k}, ScalarType::Int)) {}

  // `in` may have no columns.
  void write(const Routes& routes, const Matrix& in) const {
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
      cuda::sort_routes(
          scope.queue(), routes, in, out,
          static_cast<uint32_t*>(workspace ? workspace->mutable_data_ptr() : nullptr));
    }
  }
};

std::tuple<Tensor, Tensor, Tensor> sort_routes(const Tensor& x, const Tensor& expert_ids,
                                               int64_t experts) {
  const Matrix in = dense_rows(x, "x");
  const Routes routes = checked_routes(expert_ids, x, experts);
  const Sorted sorted(x, routes);
  sorted.write(routes, in);
  return {sorted.x, sorted.offsets, sorted.rows};
}

Gating gating_of(bool gpt_oss) { return gpt_oss ? Gating::kGptOss : Gating::kSwiglu; }

void check_pairs(int64_t columns) {
  STD_TORCH_CHECK(columns % 2 == 0, "gate_up has ", columns,
                  " columns; gates and ups come in pairs, so it needs an even number");
}

void write_gated(const Matrix& in, Gating kind, const Tensor& result) {
  const Matrix out = fresh_matrix(result, in.format, 1, in.rows, in.columns / 2);
  if (result.is_cuda()) {
    const CudaScope scope(result);
    if constexpr (kWithCuda) cuda::gate(scope.queue(), in, kind, out);
  } else {
    cpu::gate(in, kind, out, cpu_threads());
  }
}

Tensor gate(const Tensor& gate_up, bool gpt_oss) {
  const Matrix in = dense_rows(gate_up, "gate_up");
  check_pairs(in.columns);
  Tensor result = new_tensor(gate_up, {in.rows, in.columns / 2});
  write_gated(in, gating_of(gpt_oss), result);
  return result;
}

// Sorting, both products with fp8 activations, and the gate, to the bits of those ops in turn. It
// has no gradient, so the launches that quantise can sort and gate on their way.
std::tuple<Tensor, Tensor> rounded_experts(
    const Tensor& x, const Tensor& expert_ids, Tensor gate_up, OptionalTensor gate_up_scales,
    OptionalTensor gate_up_global_scale, int64_t gate_up_format, OptionalTensor gate_up_bias,
    Tensor down, OptionalTensor down_scales, OptionalTensor down_global_scale, int64_t down_format,
    OptionalTensor down_bias, bool gpt_oss, int64_t invariance, bool only_if_faster,
    bool fast_accum) {
  Matrix in = dense_rows(x, "x");
  STD_TORCH_CHECK(gate_up.dim() == 3 && down.dim() == 3 && gate_up.size(0) == down.size(0),
                  "gate_up has shape ", to_text(gate_up.sizes()), " and down has shape ",
                  to_text(down.sizes()), "; each must have a matrix for each expert");
  check_pairs(gate_up.size(1));
  STD_TORCH_CHECK(gate_up.size(1) <= kMaxExtent, "gate_up has shape ", to_text(gate_up.sizes()),
                  "; an expert must have at most ", kMaxExtent, " rows");
  const Routes routes = checked_routes(expert_ids, x, gate_up.size(0));
  Sorted sorted(x, routes);
  const Tensor gated = new_tensor(x, {routes.count(), gate_up.size(1) / 2});
  const auto by_expert = [&](const Tensor& rows, Operand w, OptionalTensor bias) {
    return Product{{"x", in.format, rows, {}, {}},
                   std::move(w),
                   std::move(bias),
                   in.format,
                   false,
                   Format::kFp8,
                   checked_invariance(invariance),
                   sorted.offsets,
                   {},
                   1,
                   1,
                   {},
                   {},
                   only_if_faster,
                   fast_accum};
  };
  Product first = by_expert(sorted.x,
                            {"gate_up", checked_format(gate_up_format), std::move(gate_up),
                             std::move(gate_up_scales), std::move(gate_up_global_scale)},
                            std::move(gate_up_bias));
  Product second = by_expert(gated,
                             {"down", checked_format(down_format), std::move(down),
                              std::move(down_scales), std::move(down_global_scale)},
                             std::move(down_bias));
  const bool feeds_first = takes_feed(first);
  const bool feeds_second =
      takes_feed(second) && gated.size(1) * info(in.format).code_bits % 128 == 0;

  const cuda::RowFeed tokens{in, static_cast<const int32_t*>(sorted.rows.data_ptr()), routes.top_k};
  if (feeds_first) first.feed = &tokens, in.columns = 0;
  sorted.write(routes, in);
  const Tensor both = dense_product(first);
  first.x.codes = sorted.x = Tensor();  // the second product's output can take its memory

  const cuda::RowFeed gates{dense_rows(both, "gate_up"), nullptr, 1, gating_of(gpt_oss)};
  if (feeds_second) {
    second.feed = &gates;
  } else {
    write_gated(gates.from, gates.gating, gated);
  }
  return {dense_product(second), sorted.rows};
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
  library.impl("_rounded_experts", MXMM_BOX(rounded_experts));
  library.impl("_sum_routes", MXMM_BOX(sum_routes));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mxmm, library) {
  library.def("_sort_routes(Tensor x, Tensor expert_ids, int experts) -> (Tensor, Tensor, Tensor)");
  library.def("_gate(Tensor gate_up, bool gpt_oss) -> Tensor");
  library.def(
      "_rounded_experts(Tensor x, Tensor expert_ids, Tensor gate_up, Tensor? gate_up_scales, "
      "Tensor? gate_up_global_scale, int gate_up_format, Tensor? gate_up_bias, Tensor down, "
      "Tensor? down_scales, Tensor? down_global_scale, int down_format, Tensor? down_bias, "
      "bool gpt_oss, int invariance, bool only_if_faster, bool fast_accum) -> (Tensor, Tensor)");
  library.def("_sum_routes(Tensor y, Tensor rows, Tensor expert_weights) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(mxmm, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(mxmm, CUDA, library) { implement(library); }

}  // namespace mxmm::ops
