// The Hopper kernel's tiles and shared memory. The kernel and the planner both read them from here.
#pragma once

#include <algorithm>
#include <cstdint>

#include "formats/formats.h"
#include "plan/device.h"
#include "plan/hopper_deal.h"

namespace mxmm::hopper {

constexpr int kChunkRowBytes = 128;  // of each token: what four wgmmas sum over
// A tile's "rows" are outputs: the weight's rows, or its columns when it is transposed.
constexpr int kGroupRows = 64;  // for each consumer warpgroup
constexpr int kWarpgroups = 2;  // of consumers; four on 256 rows were no faster
constexpr int kRows = kWarpgroups * kGroupRows;
constexpr int kMinStages = 2;
constexpr int kMaxStages = 8;
constexpr int kMaxCluster = 8;
constexpr int kMaxSharedBytes = 227 << 10;
constexpr int kMaxInboxBytes = 32 << 10;
constexpr int kTickets = 2;
constexpr int kTicketHeadBytes = 32;
// The tensor cores drop the low bits of each FP8 product. Sums of one sign lose 1.5% over this many
// chunks, and twice that over twice as many.
constexpr int kRunChunks = 8;
// Sums are carried from run to run in fp32 up to this many tokens, and beyond in bf16, with the
// remainder left in the tensor cores. That grows with K, and counts against the run.
constexpr int kMostFp32CarryTokens = 160;
constexpr int64_t kMostBf16CarryK = 32768;
// Tiles above the first of these share one kernel, which has a main loop for each width.
constexpr int kMostNarrowTokens = 128;
constexpr int kWideTokens = 256;
// A group's wide tile is fetched in as many boxes of this many as it needs.
constexpr int kGroupBoxTokens = 32;
// A thread gates this many rows of a token at a time.
constexpr int kGatedRows = 8;

// What a kernel is compiled for, but for the tokens of a wide tile.
struct Shape {
  FormatInfo x;
  FormatInfo w;
  bool transposed;
  int tokens;
  bool reordered = false;  // 16-bit x comes in the order that suits the weights; see reorder.cu

  constexpr bool is_wide() const { return tokens > kMostNarrowTokens && !reordered && !swapped(); }
  // The tokens that the tile's kernel has registers and tickets for.
  constexpr int capacity() const { return is_wide() ? kWideTokens : tokens; }
  constexpr int chunk_k() const { return kChunkRowBytes * 8 / x.code_bits; }
  // A weight stage holds 128 bytes for each row, or 96 of 6-bit codes.
  constexpr int stage_k() const {
    return w.code_bits == 6 ? 128 : kChunkRowBytes * 8 / w.code_bits;
  }
  constexpr int64_t padded_k(int64_t k) const {
    return ceil_div<int64_t>(k, stage_k()) * stage_k();
  }
  constexpr int code_bytes() const { return kRows * stage_k() * w.code_bits / 8; }
  constexpr int stage_chunks() const { return stage_k() / chunk_k(); }

  // Whether each chunk is summed apart and then added in fp32: FP8 tensor cores keep too few bits,
  // and no 16-bit operand holds code x fp32 scale.
  constexpr bool promotes() const {
    return (x.code_bits == 8 && !folds()) || (w.scale_bits == 32 && !transposed);
  }
  // Whether there is also a loop that leaves FP8 sums in the tensor cores, for fast_accum.
  constexpr bool may_keep_sums() const {
    return x.code_bits == 8 && x.scale_bits + w.scale_bits == 0 && tokens == kWideTokens;
  }
  // Byte scales on FP8 tensor cores; see folding.cuh.
  constexpr bool folds() const { return x.code_bits == 8 && w.scale_bits == 8; }
  // An MXFP4 block that lies 19 binades below its row's largest rounds to zeros.
  constexpr int table_bytes() const {
    return !folds() || w.code_bits > 4 ? 0 : 8 * (w.block == Nvfp4::kBlock ? 512 : 20);
  }
  // Chunks in a stage of x. With few tokens, one would be over before its barriers are.
  constexpr int x_chunks() const {
    if (x.code_bits == 8 || promotes() || tokens > 128) return 1;
    return std::min(tokens <= 64 ? 4 : 2, stage_chunks());
  }

  // The main loops for 16-bit x can stop only after an even number of chunks.
  constexpr int least_chunks() const {
    if (reordered) return stage_chunks();
    return x.code_bits == 8 ? 1 : std::min(stage_chunks(), std::max(2, x_chunks()));
  }

  // The stored rows that a weight stage takes scales from, and the bytes that it takes of each.
  constexpr int scale_rows() const { return transposed ? stage_k() : kRows; }
  constexpr int scale_bytes() const {
    return (transposed ? kRows : stage_k()) / w.block * w.scale_bits / 8;
  }

  // With 128 x 128 scales the operands change places, so that what the kernel calls tokens are
  // weight rows. A thread then needs 2 + 2 scales for a chunk, rather than 1 + 64.
  constexpr bool swapped() const { return x.block_rows > 1; }

  // Whether the epilogue can take a SiLU gate. FP8 x leaves that to the launch that quantises.
  constexpr bool gates() const { return x.code_bits == 16 && !transposed && w.block_rows == 1; }

  // Outputs leave in boxes, of which each warpgroup can have two on their way.
  constexpr int out_box_tokens() const {
    return capacity() % 64 == 0 ? 64 : tokens % 48 == 0 ? 48 : tokens % 32 == 0 ? 32 : 16;
  }
  constexpr int out_box_bytes() const { return out_box_tokens() * kGroupRows * 2; }
  constexpr int out_boxes() const { return std::min(capacity() / out_box_tokens(), 2); }
  // A Patch takes the boxes' place.
  constexpr int patch_tokens() const { return out_boxes() * out_box_tokens() == 128 ? 64 : 32; }
  constexpr int out_bytes() const {
    return std::max(out_boxes() * out_box_bytes(), patch_tokens() * kGroupRows * 4);
  }

  // A cluster that splits K cuts each warpgroup's sums into this many parts; see gather.cuh. Two
  // pay once they save an owner about 20 KiB. Registers can't be indexed, so a wide tile is not
  // cut.
  constexpr int sum_parts(int cluster) const {
    return cluster >= 2 * kWarpgroups && !is_wide() && !swapped() && (cluster - 1) * tokens >= 160
               ? 2
               : 1;
  }
  // What the owner of a part receives.
  constexpr int inbox_bytes(int cluster) const {
    return (cluster - 1) * tokens / sum_parts(cluster) * kGroupRows * 4;
  }
  // Whether a block of the summing kernel finds registers beside this kernel's.
  constexpr bool leaves_registers() const {
    return !reordered && tokens <= (x.scale_bits > 0 ? 32 : 64);
  }
  constexpr int ticket_bytes() const {
    return kTicketHeadBytes + (kRows + capacity() + (swapped() ? tokens : kRows)) * 4 +
           (folds() ? kRows : 0);
  }
};

// [x stages][weight stages][output boxes][inbox][tickets][fold table][barriers]. A stage is its
// codes and then their scales; swizzled boxes begin at multiples of 1024.
struct Layout {
  int x_stages, x_stage_bytes;
  int w_stages, w_stage_bytes, w_offset;
  // Scale rows that begin at any byte (MXFP4 has 90 a row at K = 2880) take one word more.
  int scale_pitch;
  int inbox_offset;  // 0 where the rings double as the inbox; see gather
  int out_offset, tickets_offset, table_offset, barriers_offset;
  int bytes;
};

constexpr Layout make_layout(const Shape& shape, int x_stages, int w_stages, int cluster,
                             bool scales_aligned) {
  const auto padded = [](int bytes) { return ceil_div(bytes, 1024) * 1024; };
  Layout layout{};
  layout.x_stages = x_stages;
  layout.x_stage_bytes =
      padded(shape.tokens * (shape.x_chunks() * kChunkRowBytes + shape.x.scale_bits / 8));
  layout.w_stages = w_stages;
  layout.scale_pitch = shape.scale_bytes() + (scales_aligned || shape.w.scale_bits != 8 ? 0 : 4);
  layout.w_stage_bytes = padded(shape.code_bytes() + shape.scale_rows() * layout.scale_pitch);
  layout.w_offset = x_stages * layout.x_stage_bytes;
  layout.out_offset = layout.w_offset + w_stages * layout.w_stage_bytes;
  const int out_end = layout.out_offset + kWarpgroups * shape.out_bytes();
  const int tickets_bytes = kTickets * shape.ticket_bytes();
  const int barriers_bytes = (x_stages + w_stages + 2 * kTickets + 1) * 16;
  layout.bytes = out_end + tickets_bytes + shape.table_bytes() + barriers_bytes;
  const int inbox_bytes = shape.inbox_bytes(cluster);
  if (inbox_bytes <= std::clamp(kMaxSharedBytes - layout.bytes, 0, kMaxInboxBytes)) {
    layout.inbox_offset = out_end;
    layout.bytes += inbox_bytes;
  }
  layout.barriers_offset = layout.bytes - barriers_bytes;
  layout.table_offset = layout.barriers_offset - shape.table_bytes();
  layout.tickets_offset = layout.table_offset - tickets_bytes;
  return layout;
}

// How many of a shared tile's steps its leaders take; see kernels/hopper/schedule.cuh. Storing the
// sums of a tail counts as one step more.
constexpr int64_t lead_steps(int64_t sharers, int64_t tiles, int64_t steps) {
  if (tiles == 0 || sharers % tiles == 0) return steps;
  return std::min(ceil_div((sharers - sharers % tiles) * (steps + 1), sharers), steps - 1);
}

// The kernel that adds partial sums. Where it fits beside the main one, it is ready when that ends,
// and the next main kernel starts up and prefetches while it works.
constexpr int kSummingThreads = 512;
constexpr int kSummingPitch = kGroupRows + 4;  // a fragment's stores fall into different banks
constexpr int kSummingBytes = kSummingThreads / 128 * 8 * kSummingPitch * 4;

constexpr bool leaves_room(const Layout& layout, const Device& device) {
  return layout.bytes + kSummingBytes + 3 * 1024 <= device.shared_bytes_per_sm;
}

}  // namespace mxmm::hopper
