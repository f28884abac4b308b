// The kernel for one row of x and an FP4 weight, where decoding and a launch's fixed costs weigh
// more than memory does.
//
// mma.sync's 8 columns hold not 8 tokens but 8 slabs of the one, and its row g meets its column g.
// So each four lanes can take any slab of any quad of weight rows, and only the diagonal is kept:
//
//   quad 0: | 0 | 1 | 2 | ... | 21 | 22 |     A stripe's slabs are numbered so, and a turn gives
//   quad 1: | 23 | 24 | ...             |     the next 128 to the block's 128 groups of lanes.
//
// That shares a matrix evenly down to four rows an SM, with no split of K between blocks. x and the
// stripe's scales are put into shared memory first, and a lane copies only codes that it reads
// itself, so no warp waits for another until the end. Then each row's slabs are added in one order.
#include <stdexcept>

#include "kernels/decode_row/inputs.cuh"
#include "kernels/decode_row/output.cuh"
#include "kernels/launch.cuh"
#include "kernels/linear.h"
#include "ptx/mma.cuh"
#include "ptx/registers.cuh"

namespace mxmm::cuda {
namespace row {
namespace {

// One turn. The sums of the lane's slab are right in the lanes that hold mma.sync's diagonal.
template <typename W, typename Element>
__device__ __forceinline__ float4 multiply(Quads<W, Element>& quads, uint32_t x, bool is_odd) {
  using LanePiece = Piece<W, Element>;
  LanePiece pieces[kQuadRows];
  const uint32_t x_at = x_offset(4 * quads.piece());
  quads.load(pieces);
  quads.advance();
  float sums[2][4] = {};
  const auto run = [&](auto has_small_scales) {
    constexpr bool kSmall = decltype(has_small_scales)::value;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const auto b = ptx::load_shared<uint4>(x + (x_at ^ index * kChunkBytes));
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        uint32_t top[4];
        uint32_t bottom[4];
        pieces[2 * r].template unpack<false, kSmall>(index, top);
        pieces[2 * r + 1].template unpack<false, kSmall>(index, bottom);
        ptx::mma<Element>(sums[r], {top[0], bottom[0], top[1], bottom[1]}, b.x, b.y);
        ptx::mma<Element>(sums[r], {top[2], bottom[2], top[3], bottom[3]}, b.z, b.w);
      }
      if (index == 0) quads.fetch();  // the last codes are in registers by now
    }
  };
  if constexpr (LanePiece::kHasShortcut) {
    const uint32_t largest =
        max(max(pieces[0].scales, pieces[1].scales), max(pieces[2].scales, pieces[3].scales));
    if (__builtin_expect(__all_sync(kWholeWarp, largest <= LanePiece::kLargestSmallScale), 1)) {
      run(std::true_type{});
    } else {
      run(std::false_type{});
    }
  } else {
    run(std::false_type{});
  }
  return {is_odd ? sums[0][1] : sums[0][0], is_odd ? sums[0][3] : sums[0][2],
          is_odd ? sums[1][1] : sums[1][0], is_odd ? sums[1][3] : sums[1][2]};
}

// Where each SM is to have one block, the card's scheduler may yet give two to one that falls idle
// early, which doubles the kernel's time. So such blocks start with spare warps, and two don't fit
// into an SM's registers. The spare ones soon end, which makes room for the next kernel's block.
constexpr int kSpareThreads = 128;
#if __CUDA_ARCH__ >= 900
[[maybe_unused]] constexpr int kRegisters = 56;
#else
[[maybe_unused]] constexpr int kRegisters = 96;  // kernels don't overlap
#endif

template <typename X, typename W>
__global__ void MXMM_REGISTERS(kRegisters, kThreads + kSpareThreads)
    decode_row_kernel(const __grid_constant__ LinearParams params,
                      const __grid_constant__ RowConfig config) {
  using Element = typename X::Element;
  using LaneQuads = Quads<W, Element>;
  extern __shared__ __align__(128) uint8_t shared[];
  const uint32_t base = ptx::shared_address(shared);
  const uint32_t sums = base + config.layout.sums;
  const RowView order = config.fused.order;
  // The shuffle tells the compiler that a warp branches as one.
  const uint32_t warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (warp >= kThreads / 32) {
    ptx::wait_for_predecessor();
    return;
  }
  Work work = config.work(params);
  if (params.grouped() && !place<1>(params, config.fused, work)) return;

  const bool brings_x = warp < kHalf / 32;
  const RowOfX<Element> x(config, base);
  LaneQuads quads(config, work, base);
  const uint32_t slabs = static_cast<uint32_t>(work.rows) / kQuadRows * config.slabs;
  int slabs_left = static_cast<int>(slabs - warp * 8);
  const Run run(brings_x ? config.codes : config.scales, work, order);
  const uint8_t* source = ptx::keep(params.x.codes.row(work.batch, work.first_token));
  // These branches come last, or ptxas would move the work above past the wait.
  run.prefetch(config.prefetch_bytes, sums);
  if (brings_x) x.warm_l2();

  ptx::wait_for_predecessor();
  if (brings_x) {
    x.fetch(source);
  } else {
    run.fetch(base + config.layout.scales +
              (threadIdx.x & order.paired) * config.layout.scale_run_bytes);
  }
  ptx::commit_copies();
  quads.fetch();
  if (slabs_left <= config.lead_slabs) ptx::release_successor();
  const RowOutput<X> output(params, config, work);
  const uint32_t lane = threadIdx.x % 32;
  // The other lanes' places lie past the end.
  uint32_t to = ptx::keep(lane % 4 == lane / 8 ? threadIdx.x / 4 * kChunkBytes : 1U << 30);
  ptx::wait_for_copies<1>();
  x.prepare();
  __syncthreads();

#pragma unroll 1
  while (slabs_left > 0) {
    const float4 four = multiply(quads, base + config.layout.x, (to & kChunkBytes) != 0);
    ptx::store_shared_if(to < slabs * kChunkBytes, sums + to, four);
    to += kTurnSlabs * kChunkBytes;
    slabs_left -= kTurnSlabs;
    if (slabs_left <= config.lead_slabs) ptx::release_successor();
  }
  output.write(sums, LaneQuads::LanePiece::kFactor);
}

}  // namespace
}  // namespace row

void launch_decode_row(const Queue& queue, const LinearParams& params, const Problem& problem,
                       const Plan& plan, const Fusion& fusion) {
  const row::RowConfig config = row::configure(params, problem, plan, fusion);
  const int64_t blocks = dealt_batches(params, 1) * config.tokens.value() * config.stripes.value();
  const int spare = blocks <= queue.device->sms ? row::kSpareThreads : 0;
  const Grid grid{blocks, row::kThreads + spare, config.layout.bytes, plan.overlap};
  const bool is_bf16 = params.x.format == Format::kBf16;
  if (params.w.format == Format::kMxfp4 && is_bf16) {
    launch<row::decode_row_kernel<Bf16, Mxfp4>>(queue, grid, params, config);
  } else if (params.w.format == Format::kNvfp4 && is_bf16) {
    launch<row::decode_row_kernel<Bf16, Nvfp4>>(queue, grid, params, config);
  } else if (params.w.format == Format::kNvfp4 && params.x.format == Format::kFp16) {
    launch<row::decode_row_kernel<Fp16, Nvfp4>>(queue, grid, params, config);
  } else {
    throw std::logic_error("mxmm: the plan names a kernel that wasn't built");
  }
}

}  // namespace mxmm::cuda
