// An operand turns weight stages into wgmma's register operand, a chunk (four wgmmas) at a time:
//
//   aim          takes note of a segment's ticket
//   decode       gives chunk `index` of a stage; chunks come in order
//   load_ahead   reads what that chunk needs, one chunk early; only where x is reordered
//   decode_half  does that in two calls, for FP8 tensor cores with Config::kPromotes
//   scale        gives what a row's sums over a chunk are multiplied by, with Config::kPromotes
//
// Those of folding.cuh have steps of their own, for long_runs.cuh.
//
// Its sums lack a factor of kFactor, and its fragment rows are the outputs that kOrder says.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/hopper/pipeline.cuh"
#include "kernels/hopper/row_order.cuh"
#include "kernels/warp/unpack.cuh"
#include "ptx/shared.cuh"

namespace mxmm::hopper {

struct Fragments {
  uint32_t a[4][4];    // [step][2 x half of the step's K + which of the lane's two rows]
  uint32_t scales[2];  // as the operand's scale() reads them
};

// With g = lane / 4, a lane's fragment rows are this and this + 8.
__device__ __forceinline__ int fragment_row() {
  return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
}

// Byte `byte` of a row of 128 under the copy engine's swizzle.
__device__ __forceinline__ uint32_t swizzled(int row, int byte) {
  return row * 128 + (byte ^ row % 8 * 16);
}

// Where a stage holds the scales of its row `row`. Stages begin at multiples of 4 rows and
// of 4 bytes, so the skew is the same in all.
template <typename C>
__device__ uint32_t scale_row_offset(const Arguments& args, const Ticket<C>& ticket, int row) {
  if constexpr (C::W::kBlockRows > 1) return C::kCodeBytes;
  uint32_t skew = 0;
  if constexpr (C::W::Scale::kBits == 8) {
    const uint32_t stored = row_view<C>(args).stored(row);
    skew =
        (ticket.scale_skew + stored * static_cast<uint32_t>(args.params.w.scales.row_stride)) % 4;
  }
  return C::kCodeBytes + row * args.layout.scale_pitch + skew;
}

}  // namespace mxmm::hopper
