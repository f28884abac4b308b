// A few tokens against a dense weight that the decode kernel would have to copy first: one in fp32,
// or with unaligned rows. A block takes four rows. They and x come to shared memory a span at a
// time, in aligned chunks wherever they begin, and the threads take turns along K.
#include <algorithm>

#include "formats/routes.h"
#include "kernels/epilogue.cuh"
#include "kernels/launch.cuh"
#include "kernels/linear.h"
#include "kernels/quantize/chunks.cuh"
#include "kernels/scheduler.cuh"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "ptx/shared.cuh"

namespace mxmm::cuda {
namespace {

constexpr int kRows = 4;
constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpLanes;
constexpr int kSums = kFewRowsTokens * kRows;
static_assert(kSums == kWarpLanes);

// In shared memory a row's span has a chunk to spare, so that it can begin as it does in its own.
__device__ __host__ constexpr int pitch_of(int span_bytes) { return span_bytes + kChunkBytes; }

// Copies `count` elements, but for chunks that aren't whole, and returns where the first one then
// lies.
template <typename Type>
__device__ __forceinline__ uint32_t fetch(uint32_t to, const uint8_t* from, int64_t stride,
                                          int count) {
  using Item = Storage<Type::kBits>;
  if (stride != sizeof(Item)) {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += kThreads) {
      ptx::store_shared(to + i * sizeof(Item), *reinterpret_cast<const Item*>(from + i * stride));
    }
    return to;
  }
  const int skew = static_cast<int>(reinterpret_cast<uintptr_t>(from) % kChunkBytes);
  const int end = skew + count * static_cast<int>(sizeof(Item));
  from -= skew;
  const int first = skew == 0 ? 0 : kChunkBytes;
  const int last = end / kChunkBytes * kChunkBytes;
#pragma unroll 2
  for (int at = first + threadIdx.x * kChunkBytes; at < last; at += kThreads * kChunkBytes) {
    ptx::copy_async_part(to + at, from + at, kChunkBytes);
  }
  return to + skew;
}

// What `fetch` left out, by 8 lanes for a row's first chunk and 8 for its last.
template <typename Type>
__device__ __forceinline__ void fetch_ends(uint32_t to, const uint8_t* from, int count, int lane) {
  using Item = Storage<Type::kBits>;
  constexpr int kEach = kChunkBytes / sizeof(Item);
  const int skew = static_cast<int>(reinterpret_cast<uintptr_t>(from) % kChunkBytes / sizeof(Item));
  const int tail = (skew + count) / kEach * kEach;
  const bool is_head = lane < kChunkBytes / 2;
  const int at = is_head ? lane : tail + lane - kChunkBytes / 2;
  const int end = !is_head ? skew + count : skew > 0 ? min(kEach, tail) : 0;
  if (at >= skew && at < end) {
    ptx::store_shared(to + at * sizeof(Item), reinterpret_cast<const Item*>(from)[at - skew]);
  }
}

template <typename Type>
__device__ __forceinline__ float value_at(uint32_t row, int index) {
  const uint32_t bits = ptx::load_shared<Storage<Type::kBits>>(row + index * (Type::kBits / 8));
  return Type::kBits == 32 ? bit_cast<float>(bits) : unpack<Type>(bits, 0);
}

// Lane i gets the warp's total of sums[i]. Each round halves what a lane still holds.
template <int Half = kSums / 2>
__device__ __forceinline__ float total_for_lane(float (&sums)[kSums]) {
  const bool keeps_upper = (threadIdx.x & Half) != 0;
#pragma unroll
  for (int i = 0; i < Half; ++i) {
    const float lower = sums[i];
    const float upper = sums[Half + i];
    sums[i] =
        (keeps_upper ? upper : lower) + __shfl_xor_sync(~0U, keeps_upper ? lower : upper, Half);
  }
  if constexpr (Half > 1) return total_for_lane<Half / 2>(sums);
  return sums[0];
}

// A span of the block's weight rows, and after them of its tokens.
template <typename Type>
class Span {
  static constexpr int kLanes = kChunkBytes;  // that fetch a row's ends

 public:
  __device__ Span(const LinearParams& params, const Work& work, uint32_t shared, int pitch)
      : params_(params), work_(work), shared_(shared), pitch_(pitch) {}

  __device__ __forceinline__ void fill(int first, int count) {
#pragma unroll
    for (int i = 0; i < kRows + kFewRowsTokens; ++i) {
      rows_[i] = i >= kRows + work_.tokens ? rows_[0]  // such sums are never stored
                                           : fetch<Type>(shared_ + i * pitch_, source(i, first),
                                                         view(i).column_stride, count);
    }
    ptx::commit_copies();
#pragma unroll 1
    for (int i = threadIdx.x / kLanes; i < kRows + work_.tokens; i += kThreads / kLanes) {
      if (view(i).column_stride != Type::kBits / 8) continue;
      fetch_ends<Type>(shared_ + i * pitch_, source(i, first), count, threadIdx.x % kLanes);
    }
    ptx::wait_for_copies<0>();
  }

  template <int Tokens>
  __device__ __forceinline__ void add_to(float (&sums)[kSums], int count) const {
#pragma unroll 2
    for (int k = threadIdx.x; k < count; k += kThreads) {
      float weights[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) weights[row] = value_at<Type>(rows_[row], k);
#pragma unroll
      for (int token = 0; token < Tokens; ++token) {
        const float value = value_at<Type>(rows_[kRows + token], k);
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          float& sum = sums[token * kRows + row];
          sum = fmaf(value, weights[row], sum);
        }
      }
    }
  }

 private:
  __device__ const View& view(int i) const { return (i < kRows ? params_.w : params_.x).codes; }

  // Rows past the last repeat it.
  __device__ const uint8_t* source(int i, int column) const {
    const int row =
        i < kRows ? work_.first_row + min(i, work_.rows - 1) : work_.first_token + i - kRows;
    return view(i).row(work_.batch, row) + column * view(i).column_stride;
  }

  const LinearParams& params_;
  const Work& work_;
  uint32_t shared_;
  int pitch_;
  uint32_t rows_[kRows + kFewRowsTokens] = {};
};

template <typename Type>
__global__ void __launch_bounds__(kThreads)
    few_rows_kernel(const __grid_constant__ LinearParams params, const TileScheduler scheduler,
                    int span_bytes) {
  extern __shared__ __align__(kChunkBytes) float totals[][kSums];
  const Work work = scheduler.work(blockIdx.x);
  Span<Type> span(params, work, ptx::shared_address(totals), pitch_of(span_bytes));
  const int columns = span_bytes / (Type::kBits / 8);
  ptx::release_successor();
  ptx::wait_for_predecessor();
  float sums[kSums] = {};
#pragma unroll 1
  for (int first = 0; first < params.w.columns; first += columns) {
    const int count = min(columns, static_cast<int>(params.w.columns) - first);
    span.fill(first, count);
    __syncthreads();
    if (work.tokens <= 2) {
      span.template add_to<2>(sums, count);
    } else {
      span.template add_to<kFewRowsTokens>(sums, count);
    }
    __syncthreads();
  }
  totals[threadIdx.x / kWarpLanes][threadIdx.x % kWarpLanes] = total_for_lane(sums);
  __syncthreads();
  const int token = threadIdx.x / kRows;
  const int row = threadIdx.x % kRows;
  if (token >= work.tokens || row >= work.rows) return;
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum += totals[warp][threadIdx.x];
  const int m = work.first_token + token;
  const int n = work.first_row + row;
  const float value =
      OutputColumn(params, work.batch, n).finish(params, sum, params.x.global(work.batch, m));
  store_output(params.out.format, output_address(params.out, work.batch, m, n),
               with_c(params, work.batch, m, n, value));
}

}  // namespace

void launch_few_rows(const Queue& queue, const LinearParams& params, bool overlap) {
  const TileScheduler scheduler(params, kFewRowsTokens, kRows);
  // Long spans keep many bytes in flight, so long as several blocks still share an SM.
  const auto tokens = static_cast<int>(std::min<int64_t>(params.x.rows, kFewRowsTokens));
  const int span_bytes = tokens <= 2 ? 6144 : 3072;
  const Grid grid{scheduler.blocks(), kThreads, (kRows + tokens) * pitch_of(span_bytes), overlap};
  visit_dense(params.w.format, [&](auto type) {
    launch<few_rows_kernel<decltype(type)>>(queue, grid, params, scheduler, span_bytes);
  });
}

}  // namespace mxmm::cuda
