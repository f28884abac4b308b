// From the sums of a detour's products to its outputs. A thread writes four neighbouring outputs.
#include "kernels/detours/detours.h"
#include "kernels/epilogue.cuh"
#include "kernels/groups.cuh"
#include "kernels/quantize/chunks.cuh"
#include "kernels/scheduler.cuh"
#include "plan/geometry.h"
#include "ptx/grid.cuh"

namespace mxmm::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpLanes;
constexpr int kQuad = 4;
constexpr int kSide = 64;  // of a tile that is transposed
using Quad = float[kQuad];

// Of a thread's four columns, which may serve several tokens.
class QuadWriter {
 public:
  // `group` is the batch of w and of the bias.
  __device__ QuadWriter(const LinearParams& params, int group, int column)
      : params_(params), column_(column), count_(static_cast<int>(params.n()) - column) {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (i < count_) columns_[i] = OutputColumn(params, group, column + i);
    }
  }

  __device__ void write(int batch, int token, Quad& sums, bool vectors) const {
    const float token_scale = params_.x.global(batch, token);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      sums[i] = columns_[i].finish(params_, sums[i], token_scale);
      if (i < count_) sums[i] = with_c(params_, batch, token, column_ + i, sums[i]);
    }
    const Matrix& out = params_.out;
    uint8_t* to = output_address(out, batch, token, column_);
    if (!vectors || count_ < kQuad) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        if (i < count_) store_output(out.format, to + i * out.codes.column_stride, sums[i]);
      }
    } else if (out.format == Format::kFp32) {
      *reinterpret_cast<float4*>(to) = {sums[0], sums[1], sums[2], sums[3]};
    } else {
      *reinterpret_cast<uint2*>(to) = {narrow_pair(out.format, sums[0], sums[1]),
                                       narrow_pair(out.format, sums[2], sums[3])};
    }
  }

 private:
  const LinearParams& params_;
  int column_, count_;
  OutputColumn columns_[kQuad];
};

// The first plane's sum alone says what Inf and NaN give: the others' may hold 0 x Inf.
__device__ __forceinline__ float joined(float first, float second, float third) {
  const float rest = fmaf(third, 1 / kThirdPlaneLift, second);
  return is_finite(first) ? fmaf(rest, 1 / kSecondPlaneLift, first) : first;
}

// The first `count` sums, and then zeros.
__device__ __forceinline__ void load_quad(const SliceSums& sums, const uint8_t* from, int count,
                                          Quad& to) {
  const int64_t stride = sums.values.column_stride;
  const auto plane = [&](int index) {
    return gather<F32, kQuad>(from + index * sums.w_plane_stride, stride, count);
  };
  if (sums.w_planes > 1) {
    const auto first = plane(0);
    const auto second = plane(1);
    const auto third = plane(2);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) to[i] = joined(first[i], second[i], third[i]);
    return;
  }
  visit(sums.format, [&](auto format) {
    if constexpr (decltype(format)::kDense) {
      using Element = typename decltype(format)::Element;
      const auto loaded = count >= kQuad ? *reinterpret_cast<const Chunk<Element, kQuad>*>(from)
                                         : gather<Element, kQuad>(from, stride, count);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) to[i] = loaded[i];
    }
  });
}

// A token belongs to the first group that ends after it, or to one past the last. A warp calls.
__device__ int group_of(const LinearParams& params, int token) {
  for (int first = 0;; first += kWarpLanes) {
    const uint32_t after =
        __ballot_sync(kWholeWarp, group_end(params, first + threadIdx.x % kWarpLanes) > token);
    if (after != 0) return first + __ffs(after) - 1;
  }
}

// A warp takes a run of one token's outputs.
__global__ void __launch_bounds__(kThreads)
    finish_rows(const __grid_constant__ LinearParams params, const SliceSums sums, uint32_t runs,
                bool vectors) {
  const auto tokens = static_cast<uint32_t>(params.x.rows);
  const uint32_t warp = blockIdx.x * kWarps + threadIdx.x / kWarpLanes;
  const uint32_t batch = warp / runs / tokens;
  const auto token = static_cast<int>(warp / runs % tokens);
  const auto first = static_cast<int>(warp % runs * kWarpLanes * kQuad);
  const int column = first + threadIdx.x % kWarpLanes * kQuad;
  const auto n = static_cast<int>(params.n());
  ptx::release_successor();
  ptx::wait_for_predecessor();
  if (batch >= params.out.batches) return;
  const int group = params.grouped() ? group_of(params, token) : batch;
  if (group >= params.w.batches) {
    zero_outputs(params.out, token, first, min(n - first, kWarpLanes * kQuad));
    return;
  }
  if (column >= n) return;

  const uint8_t* from =
      sums.values.row(batch, int64_t{token} * sums.x_planes) + column * sums.values.column_stride;
  Quad planes[3] = {};
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    if (i < sums.x_planes)
      load_quad(sums, from + i * sums.values.row_stride, n - column, planes[i]);
  }
  const QuadWriter writer(params, group, column);
  if (sums.x_planes > 1) {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) planes[0][i] = joined(planes[0][i], planes[1][i], planes[2][i]);
  }
  writer.write(batch, token, planes[0], vectors);
}

__global__ void __launch_bounds__(kThreads)
    finish_transposed(const __grid_constant__ LinearParams params, SliceSums sums,
                      const TileScheduler scheduler, bool vectors) {
  constexpr int kStep = kThreads / (kSide / kQuad);
  __shared__ float tile[kSide][kSide + 1];  // [output][token]
  const Work work = scheduler.work(blockIdx.x);
  const int along = threadIdx.x % (kSide / kQuad) * kQuad;
  const int down = threadIdx.x / (kSide / kQuad);
  sums.w_planes = 1;  // as it is; the compiler then leaves the other case out
  ptx::release_successor();
  ptx::wait_for_predecessor();
  Quad quads[kSide / kStep];
#pragma unroll
  for (int i = 0; i < kSide / kStep; ++i) {
    const int row = work.first_row + min(down + i * kStep, work.rows - 1);
    load_quad(
        sums,
        sums.values.row(work.batch, row) + (work.first_token + along) * sums.values.column_stride,
        work.tokens - along, quads[i]);
  }
  const QuadWriter writer(params, work.batch, work.first_row + along);
#pragma unroll
  for (int i = 0; i < kSide / kStep * kQuad; ++i) {
    tile[down + i / kQuad * kStep][along + i % kQuad] = quads[i / kQuad][i % kQuad];
  }
  __syncthreads();
#pragma unroll 1
  for (int token = down; token < work.tokens; token += kStep) {
    Quad quad;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) quad[i] = tile[along + i][token];
    writer.write(work.batch, work.first_token + token, quad, vectors);
  }
}

// For 16-bit sums that are final. A thread turns a patch of 8 by 8 in its registers, and a warp's
// patches lie 4 across and 8 down, so that it reads and writes whole sectors.
__global__ void __launch_bounds__(kThreads)
    transpose_patches(const View from, const View to, const TileScheduler scheduler) {
  constexpr int kPatch = 8;
  const Work work = scheduler.work(blockIdx.x);
  const int lane = threadIdx.x % kWarpLanes;
  const int warp = threadIdx.x / kWarpLanes;
  const int token = (warp % 4 * 4 + lane % 4) * kPatch;
  const int row = (warp / 4 * 8 + lane / 4) * kPatch;
  ptx::release_successor();
  ptx::wait_for_predecessor();
  if (token >= work.tokens || row >= work.rows) return;
  const int tokens = work.tokens - token;
  Chunk<BF16, kPatch> patch[kPatch];
#pragma unroll
  for (int r = 0; r < kPatch; ++r) {
    const uint8_t* at =
        from.row(work.batch, work.first_row + row + r) + 2 * int64_t{work.first_token + token};
    patch[r] = tokens >= kPatch ? *reinterpret_cast<const Chunk<BF16, kPatch>*>(at)
                                : gather<BF16, kPatch>(at, 2, tokens);
  }
#pragma unroll
  for (int t = 0; t < kPatch && t < tokens; ++t) {
    const auto pair = [&](int r) {
      return ptx::prmt(patch[r].words[t / 2], patch[r + 1].words[t / 2], t % 2 ? 0x7632 : 0x5410);
    };
    uint8_t* at =
        to.row(work.batch, work.first_token + token + t) + 2 * int64_t{work.first_row + row};
    *reinterpret_cast<uint4*>(at) = {pair(0), pair(2), pair(4), pair(6)};
  }
}

__global__ void __launch_bounds__(kThreads)
    shift_offsets_kernel(const View ends, int groups, int first_token, int tokens, int planes,
                         int32_t* to) {
  const int group = blockIdx.x * kThreads + threadIdx.x;
  ptx::release_successor();
  ptx::wait_for_predecessor();
  if (group >= groups) return;
  const int end = *reinterpret_cast<const int*>(ends.data + group * ends.column_stride);
  to[group] = min(max(end, first_token) - first_token, tokens) * planes;
}

}  // namespace

void finish(const Queue& queue, const SliceSums& sums, const LinearParams& params) {
  const Matrix& out = params.out;
  const bool vectors = has_vector_rows(out, 1, kQuad * info(out.format).code_bits / 8);
  if (sums.transposed && sums.is_final && out.format != Format::kFp32 &&
      has_vector_rows(out, 8, kChunkBytes)) {
    const TileScheduler scheduler(params, 2 * kSide, 2 * kSide);
    launch<transpose_patches>(queue, {scheduler.blocks(), kThreads, 0, true}, sums.values,
                              out.codes, scheduler);
    return;
  }
  if (sums.transposed) {
    const TileScheduler scheduler(params, kSide, kSide);
    launch<finish_transposed>(queue, {scheduler.blocks(), kThreads, 0, true}, params, sums,
                              scheduler, vectors);
    return;
  }
  const auto runs = ceil_div<uint32_t>(params.n(), kWarpLanes * kQuad);
  const auto blocks = ceil_div<int64_t>(out.batches * out.rows * runs, kWarps);
  launch<finish_rows>(queue, {blocks, kThreads, 0, true}, params, sums, runs, vectors);
}

void shift_offsets(const Queue& queue, const LinearParams& params, int64_t first_token, int planes,
                   int32_t* to) {
  const auto groups = static_cast<int>(params.w.batches);
  launch<shift_offsets_kernel>(queue, {ceil_div(groups, kThreads), kThreads, 0, true},
                               params.offsets, groups, static_cast<int>(first_token),
                               static_cast<int>(params.x.rows), planes, to);
}

}  // namespace mxmm::cuda
