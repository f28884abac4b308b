// The small ops of generating: checks, then the CPU back end or a kernel.
#include "cpu/generation.h"

#include <torch/csrc/stable/library.h>

#include <tuple>

#include "kernels/generation/generation.h"
#include "ops/context.h"
#include "ops/memory.h"

namespace mxmm::ops {
namespace {

constexpr int64_t kAny = -1;
constexpr int64_t kMaxHeads = 1 << 12;
constexpr int64_t kMaxSpans = 1 << 12;

// Checks the tensors of one call against its first.
struct Checker {
  const Tensor& first;
  const char* first_name;

  View strided(const Tensor& tensor, const char* name, ScalarType dtype,
               std::initializer_list<int64_t> shape) const {
    check_same_device(tensor, name, first, first_name);
    STD_TORCH_CHECK(tensor.scalar_type() == dtype, name, " is ", tensor.scalar_type(),
                    "; it must be ", dtype);
    STD_TORCH_CHECK(tensor.dim() == static_cast<int64_t>(shape.size()), name, " has shape ",
                    to_text(tensor.sizes()), "; it must have ", shape.size(), " dimensions");
    int64_t dim = 0;
    for (const int64_t size : shape) {
      STD_TORCH_CHECK(size == kAny ? tensor.size(dim) <= kMaxExtent : tensor.size(dim) == size,
                      name, " has shape ", to_text(tensor.sizes()), "; dimension ", dim,
                      " must be ", size == kAny ? "at most " : "",
                      size == kAny ? kMaxExtent : size);
      ++dim;
    }
    return checked_view(tensor, name);
  }

  View aligned(const Tensor& tensor, const char* name, ScalarType dtype,
               std::initializer_list<int64_t> shape, int64_t bytes = 16) const {
    const View view = strided(tensor, name, dtype, shape);
    const bool is_contiguous = tensor.numel() == 0 || tensor.size(tensor.dim() - 1) == 1 ||
                               view.column_stride == static_cast<int64_t>(tensor.element_size());
    const bool is_aligned = (reinterpret_cast<intptr_t>(view.data) | view.row_stride) % bytes == 0;
    STD_TORCH_CHECK(is_contiguous && is_aligned, name, " has strides ", to_text(tensor.strides()),
                    "; its rows must be contiguous, and begin at multiples of ", bytes, " bytes");
    return view;
  }
};

void check_range(int64_t value, const char* name, int64_t least, int64_t most) {
  STD_TORCH_CHECK(value >= least && value <= most, name, " is ", value, "; it must be from ", least,
                  " to ", most);
}

uint32_t heads_of(const Tensor& tensor, const char* name, int64_t head_size) {
  check_range(head_size, "head_size", kHeadVector, kMaxHeadSize);
  STD_TORCH_CHECK(head_size % kHeadVector == 0, "head_size is ", head_size,
                  "; it must be a multiple of ", kHeadVector);
  const int64_t heads = tensor.size(1) / head_size;
  STD_TORCH_CHECK(heads * head_size == tensor.size(1) && heads >= 1 && heads <= kMaxHeads, name,
                  " has shape ", to_text(tensor.sizes()), "; a row must hold from 1 to ", kMaxHeads,
                  " heads of ", head_size);
  return heads;
}

// With `spans` of 0 the queries keep their order. Otherwise they are grouped, once for each span.
Tensor rotate(const Tensor& queries, const Tensor& keys, const Tensor& values, const Tensor& angles,
              const OptionalTensor& query_norm, const OptionalTensor& key_norm, double eps,
              int64_t head_size, const Tensor& key_cache, const Tensor& value_cache,
              const Tensor& slots, int64_t spans) {
  const Checker check{queries, "queries"};
  const ScalarType dtype = queries.scalar_type();
  Rotation job{};
  job.format = dense_format(dtype, "queries");
  job.queries = check.aligned(queries, "queries", dtype, {kAny, kAny});
  const int64_t tokens = queries.size(0);
  job.keys = check.aligned(keys, "keys", dtype, {tokens, kAny});
  job.values = check.aligned(values, "values", dtype, {tokens, keys.size(1)});
  job.query_heads = heads_of(queries, "queries", head_size);
  job.key_heads = heads_of(keys, "keys", head_size);
  STD_TORCH_CHECK(job.query_heads % job.key_heads == 0, "there are ", job.query_heads,
                  " query heads; that must be a multiple of the ", job.key_heads, " key heads");
  job.angles = check.aligned(angles, "angles", ScalarType::Float, {tokens, kAny});
  STD_TORCH_CHECK(angles.size(1) <= head_size && angles.size(1) % (int64_t{2} * kHeadVector) == 0,
                  "angles has shape ", to_text(angles.sizes()), "; its rows must be a multiple of ",
                  2 * kHeadVector, " long, and no longer than a head");
  const auto weights = [&](const OptionalTensor& norm, const char* name) -> const float* {
    if (!norm) return nullptr;
    return reinterpret_cast<float*>(
        check.aligned(*norm, name, ScalarType::Float, {head_size}).data);
  };
  job.query_norm = weights(query_norm, "query_norm");
  job.key_norm = weights(key_norm, "key_norm");
  job.slots = reinterpret_cast<int32_t*>(
      check.aligned(slots, "slots", ScalarType::Int, {tokens}, sizeof(int32_t)).data);
  const auto written = [&](const Tensor& cache, const char* name, int64_t rows) {
    View view = check.aligned(cache, name, dtype, {rows, keys.size(1)});
    view.data = static_cast<uint8_t*>(cache.mutable_data_ptr());
    return view;
  };
  job.key_cache = written(key_cache, "key_cache", kAny);
  job.value_cache = written(value_cache, "value_cache", key_cache.size(0));
  check_range(spans, "spans", 0, kMaxSpans);
  job.eps = static_cast<float>(eps);
  job.tokens = tokens;
  job.head_size = head_size;
  job.turned = angles.size(1);
  job.cache_rows = key_cache.size(0);
  job.group = spans > 0 ? job.query_heads / job.key_heads : 1;
  job.copies = std::max<int64_t>(spans, 1);
  Tensor result = new_tensor(queries, {tokens * job.copies, queries.size(1)});
  job.out = fresh_matrix(result, job.format, 1, result.size(0), result.size(1)).codes;
  if (queries.is_cuda()) {
    const CudaScope scope(queries);
    if constexpr (kWithCuda) cuda::rotate(scope.queue(), job);
  } else {
    cpu::rotate(job, cpu_threads());
  }
  return result;
}

Tensor merge_spans(const Tensor& parts, const Tensor& log_sums, const OptionalTensor& sinks,
                   int64_t head_size, int64_t spans, int64_t members) {
  const Checker check{parts, "parts"};
  Merge job{};
  job.format = dense_format(parts.scalar_type(), "parts");
  job.parts = check.aligned(parts, "parts", parts.scalar_type(), {kAny, kAny});
  job.groups = heads_of(parts, "parts", head_size);
  check_range(spans, "spans", 1, kMaxSpans);
  check_range(members, "members", 1, kMaxHeads / job.groups);
  STD_TORCH_CHECK(parts.size(0) % (spans * members) == 0, "parts has shape ",
                  to_text(parts.sizes()), "; it must have ", spans * members,
                  " rows for each token");
  job.log_sums =
      check.strided(log_sums, "log_sums", ScalarType::Float, {job.groups, parts.size(0)});
  if (sinks) job.sinks = check.strided(*sinks, "sinks", ScalarType::Float, {job.groups * members});
  job.tokens = parts.size(0) / (spans * members);
  job.spans = spans;
  job.members = members;
  job.head_size = head_size;
  Tensor result = new_tensor(parts, {job.tokens, parts.size(1) * members});
  job.out = fresh_matrix(result, job.format, 1, result.size(0), result.size(1)).codes;
  if (parts.is_cuda()) {
    const CudaScope scope(parts);
    if constexpr (kWithCuda) cuda::merge(scope.queue(), job);
  } else {
    cpu::merge(job, cpu_threads());
  }
  return result;
}

std::tuple<Tensor, Tensor> choose_experts(const Tensor& logits, int64_t top_k, bool renormalize) {
  STD_TORCH_CHECK(logits.dim() == 2 && logits.size(1) <= kMaxRouterWidth, "logits has shape ",
                  to_text(logits.sizes()), "; it must be a matrix of at most ", kMaxRouterWidth,
                  " columns");
  const Matrix matrix = dense_matrix(logits, "logits");
  check_range(top_k, "top_k", 1, std::min<int64_t>(kMaxTopK, matrix.columns));
  const Tensor ids = new_tensor(logits, {matrix.rows, top_k}, ScalarType::Int);
  const Tensor weights = new_tensor(logits, {matrix.rows, top_k}, ScalarType::Float);
  const Choice job{matrix, static_cast<int32_t*>(ids.mutable_data_ptr()),
                   static_cast<float*>(weights.mutable_data_ptr()), static_cast<uint32_t>(top_k),
                   renormalize};
  if (logits.is_cuda()) {
    const CudaScope scope(logits);
    if constexpr (kWithCuda) cuda::choose(scope.queue(), job);
  } else {
    cpu::choose(job, cpu_threads());
  }
  return {ids, weights};
}

Tensor pick_tokens(const Tensor& logits, const OptionalTensor& noise, double temperature,
                   int64_t top_k, double top_p) {
  const Checker check{logits, "logits"};
  Pick job{};
  job.logits = check.strided(logits, "logits", ScalarType::Float, {kAny, kAny});
  check_range(logits.size(1), "the vocabulary", 1, kMaxExtent);
  job.rows = logits.size(0);
  job.tokens = logits.size(1);
  if (noise) job.noise = check.strided(*noise, "noise", ScalarType::Float, {job.rows, job.tokens});
  check_range(top_k, "top_k", 1, kMaxCandidates);
  job.top_k = top_k;
  STD_TORCH_CHECK(temperature >= 1e-30 && temperature <= 1e30, "temperature is ", temperature,
                  "; it must be from 1e-30 to 1e30");
  STD_TORCH_CHECK(top_p >= 0 && top_p <= 1, "top_p is ", top_p, "; it must be from 0 to 1");
  job.coldness = static_cast<float>(1 / temperature);
  job.cut = static_cast<float>(1 - top_p);
  Tensor result = new_tensor(logits, {job.rows}, ScalarType::Long);
  job.out = static_cast<int64_t*>(result.mutable_data_ptr());
  if (logits.is_cuda()) {
    const CudaScope scope(logits);
    static_assert(sizeof(Pick::Candidate) == sizeof(int64_t));
    OptionalTensor scratch;
    if (noise) scratch = new_tensor(logits, logits.sizes(), ScalarType::Long);
    if constexpr (kWithCuda) {
      cuda::pick(scope.queue(), job,
                 static_cast<Pick::Candidate*>(scratch ? scratch->mutable_data_ptr() : nullptr));
    }
  } else {
    cpu::pick(job);
  }
  return result;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("_rotate", MXMM_BOX(rotate));
  library.impl("_merge_spans", MXMM_BOX(merge_spans));
  library.impl("_choose_experts", MXMM_BOX(choose_experts));
  library.impl("_pick_tokens", MXMM_BOX(pick_tokens));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mxmm, library) {
  library.def(
      "_rotate(Tensor queries, Tensor keys, Tensor values, Tensor angles, Tensor? query_norm, "
      "Tensor? key_norm, float eps, int head_size, Tensor(a!) key_cache, Tensor(b!) value_cache, "
      "Tensor slots, int spans) -> Tensor");
  library.def(
      "_merge_spans(Tensor parts, Tensor log_sums, Tensor? sinks, int head_size, int spans, "
      "int members) -> Tensor");
  library.def("_choose_experts(Tensor logits, int top_k, bool renormalize) -> (Tensor, Tensor)");
  library.def(
      "_pick_tokens(Tensor logits, Tensor? noise, float temperature, int top_k, float top_p) -> "
      "Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(mxmm, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(mxmm, CUDA, library) { implement(library); }

}  // namespace mxmm::ops
