// In a step these kernels have a token or a few, so each is one round of loads and some shuffles.
// Neighbouring lanes form a team, whose size is a power of two, and a team has one task.
#include "formats/routes.h"
#include "kernels/generation/generation.h"
#include "kernels/launch.cuh"
#include "kernels/quantize/codecs.cuh"
#include "kernels/quantize/tiling.cuh"
#include "ptx/grid.cuh"

namespace mxmm::cuda {
namespace {

constexpr int kThreads = 128;

template <typename Type>
using Piece = Chunk<Type, kHeadVector>;

template <typename Type>
__device__ __forceinline__ Piece<Type> piece_of(const void* row, uint32_t index) {
  return static_cast<const Piece<Type>*>(row)[index];
}

// `tasks` teams for each token. Teams past a token's last repeat it, since all lanes must shuffle.
struct Teams {
  uint32_t tasks, blocks_per_token;
  int size_log2 = 0;

  Teams(uint32_t tasks, uint32_t lanes) : tasks(tasks) {
    while (1U << size_log2 < lanes && 1 << size_log2 < kWarpLanes) ++size_log2;
    blocks_per_token = ceil_div<uint32_t>(tasks, kThreads >> size_log2);
  }

  Grid grid(const Queue& queue, int64_t tokens) const {
    const int64_t blocks = tokens * blocks_per_token;
    // Unused, but it selects the matmul kernels' split of L1, so that they can share an SM.
    return {blocks, kThreads, blocks <= 4 * int64_t{queue.device->sms} ? 16 : 0, true};
  }

  struct Place {
    uint32_t token, task, lane;
    bool is_spare;
  };

  __device__ __forceinline__ Place place() const {
    const uint32_t task =
        blockIdx.x % blocks_per_token * (kThreads >> size_log2) + (threadIdx.x >> size_log2);
    return {blockIdx.x / blocks_per_token, min(task, tasks - 1), threadIdx.x & (size() - 1),
            task >= tasks};
  }

  __device__ __forceinline__ uint32_t size() const { return 1U << size_log2; }

  __device__ __forceinline__ float sum(float value) const {
    for (uint32_t step = size() / 2; step > 0; step /= 2) {
      value += __shfl_xor_sync(kWholeWarp, value, static_cast<int>(step));
    }
    return value;
  }
};

// A team has one head, and a lane one piece of it, with the piece that it turns with.
template <typename Type>
__global__ void __launch_bounds__(kThreads) rotate_heads(const Rotation job, const Teams teams) {
  const Teams::Place place = teams.place();
  const bool is_inside = place.lane < job.head_size / kHeadVector;
  const uint32_t own = is_inside ? place.lane : 0;
  const uint32_t half = job.turned / (2 * kHeadVector);
  ptx::release_successor();
  ptx::wait_for_predecessor();

  const Rotation::Task task = job.task(place.token, place.task, job.head_size * Type::kBits / 8);
  const bool turns = task.turns && own < 2 * half;
  const uint32_t other = !turns ? own : own < half ? own + half : own - half;
  const Piece<Type> own_piece = piece_of<Type>(task.from, own);
  const Piece<Type> other_piece = piece_of<Type>(task.from, other);
  Piece<F32> cosines{};
  Piece<F32> sines{};
  if (turns) {
    cosines = piece_of<F32>(job.angles.row(0, place.token), min(own, other));
    sines = piece_of<F32>(job.angles.row(0, place.token), max(own, other));
  }
  float values[kHeadVector];
  float others[kHeadVector];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kHeadVector; ++i) {
    values[i] = own_piece[i];
    others[i] = other_piece[i];
    squares += values[i] * values[i];
  }
  if (job.query_norm != nullptr || job.key_norm != nullptr) {
    squares = teams.sum(is_inside ? squares : 0);
  }
  if (task.norm != nullptr) {
    const float factor = rsqrtf(squares / static_cast<float>(job.head_size) + job.eps);
    const Piece<F32> own_weights = piece_of<F32>(task.norm, own);
    const Piece<F32> other_weights = piece_of<F32>(task.norm, other);
#pragma unroll
    for (int i = 0; i < kHeadVector; ++i) {
      values[i] *= factor * own_weights[i];
      others[i] *= factor * other_weights[i];
    }
  }
  if (turns) {
    const float sign = own < half ? -1 : 1;
#pragma unroll
    for (int i = 0; i < kHeadVector; ++i) {
      values[i] = values[i] * cosines[i] + sign * others[i] * sines[i];
    }
  }
  if (is_inside && !place.is_spare && task.to != nullptr) {
    reinterpret_cast<Piece<Type>*>(task.to)[own] = Piece<Type>::of(values);
  }
}

// A team has one piece of one head, and its lanes share out the spans.
template <typename Type>
__global__ void __launch_bounds__(kThreads) merge_spans(const Merge job, const Teams teams) {
  const Teams::Place place = teams.place();
  const uint32_t pieces = job.head_size / kHeadVector;
  const uint32_t head = place.task / pieces;
  const uint32_t column = head / job.members * pieces + place.task % pieces;
  ptx::release_successor();
  ptx::wait_for_predecessor();

  float top = place.lane == 0 ? job.sink(head) : -INFINITY;
  float total = softmax_term(top, top);
  float sums[kHeadVector] = {};
  for (uint32_t span = place.lane; span < job.spans; span += teams.size()) {
    const int64_t row = job.row(place.token, span, head);
    const Piece<Type> part = piece_of<Type>(job.parts.row(0, row), column);
    const float score = job.log_sum(row, head);
    const float next = fmaxf(top, score);
    const float kept = softmax_term(top, next);
    const float share = softmax_term(score, next);
#pragma unroll
    for (int i = 0; i < kHeadVector; ++i) {
      sums[i] = sums[i] * kept + (share == 0 ? 0 : share * part[i]);
    }
    total = total * kept + share;
    top = next;
  }
  float overall = top;
  for (uint32_t step = teams.size() / 2; step > 0; step /= 2) {
    overall = fmaxf(overall, __shfl_xor_sync(kWholeWarp, overall, static_cast<int>(step)));
  }
  const float kept = softmax_term(top, overall);
  total = teams.sum(total * kept);
  const float factor = total == 0 ? 0 : kept / total;
#pragma unroll
  for (float& sum : sums) sum *= factor;
  for (uint32_t step = teams.size() / 2; step > 0; step /= 2) {
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(kWholeWarp, sum, static_cast<int>(step));
  }
  if (place.lane == 0 && !place.is_spare) {
    reinterpret_cast<Piece<Type>*>(job.out.row(0, place.token))[place.task] = Piece<Type>::of(sums);
  }
}

// A warp has one token. Each lane holds `Held` logits, and lane i ends with the i-th choice.
template <typename Type, int Held>
__global__ void __launch_bounds__(kWarpLanes) choose_experts(const Choice job) {
  const uint32_t lane = threadIdx.x;
  const View& from = job.logits.codes;
  ptx::release_successor();
  ptx::wait_for_predecessor();

  float logits[Held];
  uint32_t ranks[Held];
#pragma unroll
  for (int i = 0; i < Held; ++i) {
    const uint32_t id = lane + i * kWarpLanes;
    const bool exists = id < job.logits.columns;
    logits[i] = exists ? load<Type>(from.row(0, blockIdx.x), from.column_stride, id) : -INFINITY;
    ranks[i] = exists ? rank_of(logits[i]) : 0;
  }
  uint32_t chosen = 0;
  float logit = -INFINITY;
  for (uint32_t round = 0; round < job.top_k; ++round) {
    uint32_t rank = 0;
    uint32_t id = 0;
    float value = 0;
#pragma unroll
    for (int i = 0; i < Held; ++i) {
      if (ranks[i] > rank) rank = ranks[i], id = lane + i * kWarpLanes, value = logits[i];
    }
    const uint32_t best = __reduce_max_sync(kWholeWarp, rank);
    id = __reduce_min_sync(kWholeWarp, rank == best ? id : UINT32_MAX);
    value = __shfl_sync(kWholeWarp, value, static_cast<int>(id % kWarpLanes));
    if (lane == round) chosen = id, logit = value;
#pragma unroll
    for (int i = 0; i < Held; ++i) {
      if (lane + i * kWarpLanes == id) ranks[i] = 0;
    }
  }
  const float largest = __shfl_sync(kWholeWarp, logit, 0);
  const float share = softmax_term(logit, largest);
  float total = job.renormalize ? share : 0;
  if (!job.renormalize) {
#pragma unroll
    for (const float each : logits) total += softmax_term(each, largest);
  }
#pragma unroll
  for (int step = kWarpLanes / 2; step > 0; step /= 2)
    total += __shfl_xor_sync(kWholeWarp, total, step);
  if (lane < job.top_k) {
    const int64_t at = int64_t{blockIdx.x} * job.top_k + lane;
    job.ids[at] = static_cast<int32_t>(chosen);
    job.weights[at] = share / total;
  }
}

}  // namespace

void rotate(const Queue& queue, const Rotation& job) {
  if (job.tokens == 0) return;
  const Teams teams(job.tasks(), job.head_size / kHeadVector);
  visit_dense(job.format, [&](auto type) {
    launch<rotate_heads<decltype(type)>>(queue, teams.grid(queue, job.tokens), job, teams);
  });
}

void merge(const Queue& queue, const Merge& job) {
  if (job.tokens == 0) return;
  const Teams teams(job.groups * job.members * (job.head_size / kHeadVector), job.spans);
  visit_dense(job.format, [&](auto type) {
    launch<merge_spans<decltype(type)>>(queue, teams.grid(queue, job.tokens), job, teams);
  });
}

void choose(const Queue& queue, const Choice& job) {
  if (job.logits.rows == 0) return;
  const Grid grid{job.logits.rows, kWarpLanes, 16, true};
  visit_dense(job.logits.format, [&](auto type) {
    using Type = decltype(type);
    if (job.logits.columns <= int64_t{4} * kWarpLanes) {
      launch<choose_experts<Type, 4>>(queue, grid, job);
    } else {
      launch<choose_experts<Type, kMaxRouterWidth / kWarpLanes>>(queue, grid, job);
    }
  });
}

}  // namespace mxmm::cuda
