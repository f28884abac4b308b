// What the warps of a Hopper block share: the kernel's arguments and its rings in shared memory.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kernels/epilogue.cuh"
#include "kernels/hopper/schedule.cuh"
#include "plan/fusion.h"
#include "ptx/barrier.cuh"
#include "ptx/wgmma.cuh"

namespace mxmm::hopper {

constexpr int kConsumers = kWarpgroups * ptx::kWarpgroupThreads;  // the producers come after them
constexpr int kConsumerWarps = kConsumers / 32;
constexpr int kThreads = kConsumers + ptx::kWarpgroupThreads;
struct Arguments {
  Layout layout;
  // In each map, from one batch's first matrix to the next's: 0 where they share it.
  int x_matrix_step, w_matrix_step;
  int idle_x_stages;  // those of a plane's last weight stage that lie past K, and are skipped
  int tile_tokens;
  // The copy engine is slow to make up rows past the end, so a tile that isn't full has a map of
  // its own, with smaller boxes. What its stages hold beyond those is never stored.
  int box_tokens, last_box_tokens;
  bool has_out_map;  // the copy engine takes plain 16-bit outputs whose rows are whole 16 bytes
  bool has_vectors;  // otherwise, whether a dense output and a 16-bit c come in aligned eights
  bool cuts_boxes;   // the tokens after a tile's, in its last box, may be another block's to store
  bool halves_sums;  // see gather.cuh
  int run_chunks;    // see long_runs.cuh
  bool gates;        // rows are gates and ups in turn, as `order` has them, and give one output
  RowView order;
  Activation activation;
  float4* partial_sums;
  const uint8_t* largest_scales;  // [batch][row], where scales are folded
  Schedule schedule;
  LinearParams params;
  CUtensorMap x_map, last_x_map, w_map, out_map;
};

template <typename XFormat, typename WFormat, bool Transposed, int Tokens, bool Reordered>
struct Config {
  using X = XFormat;
  using W = WFormat;
  using Element = typename X::Element;
  static constexpr Shape kShape{kInfo<X>, kInfo<W>, Transposed, Tokens, Reordered};
  static constexpr bool kTransposed = Transposed;
  static constexpr int kTokens = Tokens;
  static constexpr bool kIsWide = kShape.is_wide();

  static constexpr int kChunkK = kShape.chunk_k();
  static constexpr int kChunkBytes = Tokens * kChunkRowBytes;
  static constexpr int kStageK = kShape.stage_k();
  static constexpr int kCodeBytes = kShape.code_bytes();  // of a weight stage
  static constexpr int kStageChunks = kShape.stage_chunks();
  static constexpr int kXChunks = kShape.x_chunks();
  static constexpr int kScaleRows =
      W::kBlockRows > 1 ? 32 : kShape.scale_rows();  // a lane copies each
  static constexpr int kScaleBytes = kShape.scale_bytes();
  static constexpr int kOutBoxTokens = kShape.out_box_tokens();
  static constexpr int kOutBoxBytes = kShape.out_box_bytes();
  static constexpr int kOutBoxes = kShape.out_boxes();
  static constexpr int kOutBytes = kShape.out_bytes();
  static constexpr int kPatchTokens = kShape.patch_tokens();
  static constexpr bool kFolds = kShape.folds();
  static constexpr bool kGates = kShape.gates();
  static constexpr bool kSwapped = kShape.swapped();
  static constexpr int kTicketBytes = kShape.ticket_bytes();
  static constexpr bool kPromotes = kShape.promotes();
  // In place of promoting; see MainLoop::change_unit. Only bf16 has the range for it, and narrow
  // tiles lose more by its decoding than they gain.
  static constexpr bool kRescales =
      kIsWide && std::is_same_v<X, Bf16> && std::is_same_v<W, Fp8Block>;
  static constexpr int kLeastChunks = kShape.least_chunks();
  static constexpr bool kMayHalveSums = kShape.sum_parts(kMaxCluster) == 2;

  // A weight stage as boxes. Transposed, its stored rows run along K and it spans kRows columns.
  static constexpr int kAcrossBytes = kRows * W::Element::kBits / 8;
  static constexpr int kBoxRowBytes = Transposed ? std::min(kAcrossBytes, 128) : kCodeBytes / kRows;
  static constexpr int kBoxRows = Transposed ? kStageK : kRows;
  static constexpr int kBoxes = kCodeBytes / (kBoxRowBytes * kBoxRows);
};

// A constant in the kernels that don't gate.
template <typename C>
__device__ RowView row_view(const Arguments& args) {
  return C::kGates ? args.order : RowView{};
}

template <bool Folds>
struct LargestScales {};

template <>
struct LargestScales<true> {
  uint8_t largest_scales[kRows];
};

// All that consumers need to know of a segment, so that they hold no scheduler in registers and
// never wait for global memory. The float arrays come later than the rest, on a barrier of their
// own.
template <typename C>
struct Ticket : LargestScales<C::kFolds> {
  int x_stages;  // 0 after the last segment
  int slot;
  int scale_skew;  // the address of the matrix's first scale, modulo 4
  cuda::Work work;
  float row_scales[kRows];
  float token_scales[C::kTokens];  // times alpha and the operand's kFactor
  float biases[C::kSwapped ? C::kTokens : kRows];
};

// A warp's place in a ring. Each stage has a barrier that opens when it is full, and one that opens
// when the consumers have left it. If only the copy engine fills it, one lane speaks for its warp.
// Otherwise each lane arrives, which costs about 0.5% and lets racecheck follow the order.
class Ring {
 public:
  static constexpr int kBarriersBytes = 2 * ptx::kBarrierBytes;

  __device__ Ring(uint32_t first_stage, int stage_bytes, uint32_t barriers, int stages)
      : first_stage_(first_stage),
        stage_bytes_(stage_bytes),
        barriers_(barriers),
        stages_(stages) {}

  __device__ uint32_t stage() const { return first_stage_ + index_ * stage_bytes_; }
  __device__ uint32_t full() const { return barriers_ + index_ * kBarriersBytes; }
  __device__ uint32_t empty() const { return full() + ptx::kBarrierBytes; }
  __device__ void wait_until_full() const { ptx::wait_for_phase(full(), parity_); }
  __device__ void wait_until_empty() const { ptx::wait_for_phase(empty(), parity_ ^ 1); }

  __device__ Ring shifted(int barrier_bytes) const {
    Ring ring = *this;
    ring.barriers_ += barrier_bytes;
    return ring;
  }

  __device__ void advance() {
    const bool wraps = ++index_ == stages_;
    index_ = wraps ? 0 : index_;
    parity_ ^= wraps ? 1 : 0;
  }

 private:
  uint32_t first_stage_, stage_bytes_, barriers_;
  int stages_, index_ = 0;
  uint32_t parity_ = 0;
};

template <typename C>
struct Rings {
  __device__ Rings(uint32_t shared, const Layout& layout)
      : x(shared, layout.x_stage_bytes, shared + layout.barriers_offset, layout.x_stages),
        w(shared + layout.w_offset, layout.w_stage_bytes,
          x.full() + layout.x_stages * Ring::kBarriersBytes, layout.w_stages),
        tickets(shared + layout.tickets_offset, C::kTicketBytes,
                w.full() + layout.w_stages * Ring::kBarriersBytes, kTickets),
        inbox(shared + layout.inbox_offset, 0, tickets.full() + 2 * kTickets * Ring::kBarriersBytes,
              1) {
    static_assert(sizeof(Ticket<C>) == C::kTicketBytes);
  }

  // A warp sets barriers up one after another whatever its lanes do, so the consumer warps share
  // the work. In order they are those of x, the weights, tickets, their arrays and the inbox.
  __device__ void init(const Layout& layout, int warp, int pair) const {
    if (threadIdx.x % 32 > 0) return;
    const int staged = layout.x_stages + layout.w_stages;
#pragma unroll 1
    for (int i = warp; i <= staged + 2 * kTickets; i += kConsumerWarps) {
      const bool of_x = i < layout.x_stages;
      const bool has_scales = of_x ? C::X::kHasScales : i < staged && C::W::kHasScales;
      const bool by_each_lane =
          i >= staged + (C::kFolds ? 0 : kTickets) && i < staged + 2 * kTickets;
      const uint32_t full = x.full() + i * Ring::kBarriersBytes;
      ptx::init_barrier(full, by_each_lane ? 32 : has_scales ? 33 : 1);
      const int peers = of_x ? kConsumerWarps * (pair - 1) : 0;
      ptx::init_barrier(full + ptx::kBarrierBytes,
                        (has_scales || i >= staged ? kConsumers : kConsumerWarps) + peers);
    }
    ptx::publish_barriers();
  }

  __device__ Ticket<C>& ticket() const {
    return *static_cast<Ticket<C>*>(__cvta_shared_to_generic(tickets.stage()));
  }

  // The arrays' barriers follow the tickets', and turn with them.
  __device__ Ring ticket_arrays() const { return tickets.shifted(kTickets * Ring::kBarriersBytes); }

  Ring x, w, tickets, inbox;
};

// Where a token's block scale lies in its stage: a lane's four of every 16 tokens are together.
__device__ __forceinline__ int token_scale_offset(int token) {
  return (token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2) * 4;
}

}  // namespace mxmm::hopper
