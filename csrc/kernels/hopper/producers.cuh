// The four producer warps. Each walks the schedule on its own and fills one thing, so that a wait
// for one ring never holds up another.
#pragma once

#include <cstdint>

#include "kernels/hopper/gather.cuh"
#include "kernels/hopper/pipeline.cuh"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "ptx/tensor_copy.cuh"

namespace mxmm::hopper {

template <typename C>
__device__ int x_stages_of(const Arguments& args, const Segment& segment) {
  const int plane_steps = args.schedule.plane_steps();
  const bool ends_plane = segment.end_step == plane_steps || segment.end_step == 2 * plane_steps;
  return (segment.end_step - segment.first_step) * (C::kStageChunks / C::kXChunks) -
         (ends_plane ? args.idle_x_stages : 0);
}

template <typename C>
__device__ void copy_token_scales(const Arguments& args, const cuda::Work& work, int chunk,
                                  const Ring& ring) {
  constexpr int kEach = C::X::kBlockRows;
  const int lane = threadIdx.x % 32;
  const View& scales = args.params.x.scales;
  const uint8_t* from =
      scales.row(work.batch, work.first_token / kEach + lane) + chunk * scales.column_stride;
  const uint32_t to =
      ring.stage() + C::kChunkBytes + (C::kSwapped ? 4 * lane : token_scale_offset(lane));
#pragma unroll
  for (int i = 0; i < C::kTokens / kEach; i += 32, from += 32 * scales.row_stride) {
    if ((i + lane) * kEach < work.tokens) ptx::copy_small<4>(to + 4 * i, from, 4);
  }
  ptx::arrive_after_copies(ring.full());
}

// The boxes in which a tile's tokens come. Each block of a pair fetches half of them for both.
template <typename C>
class TokenBoxes {
 public:
  __device__ TokenBoxes(const Arguments& args, const cuda::Work& work, int rank)
      : first_token_(work.first_token), pair_(args.schedule.deal().pair), rank_(rank) {
    const bool is_ragged = C::kIsWide && args.params.grouped();
    const bool in_pieces =
        is_ragged && (pair_ > 1 || work.tokens <= args.tile_tokens - kGroupBoxTokens);
    const bool is_full = is_ragged ? !in_pieces : work.tokens == args.tile_tokens;
    map_ = is_full ? &args.x_map : &args.last_x_map;
    tokens_ = is_full ? args.box_tokens : args.last_box_tokens;
    count_ = in_pieces ? ceil_div(work.tokens, kGroupBoxTokens) : pair_;
    apart_ = in_pieces ? kGroupBoxTokens : work.tokens - tokens_;
  }

  __device__ void fetch(const Ring& ring, int chunk, int matrix) const {
    ptx::expect_bytes(ring.full(), C::kXChunks * kChunkRowBytes * tokens_ * count_);
    const auto fetch_box = [&](int i, int token) {
      const uint32_t to = ring.stage() + i * C::kChunkBytes + token * kChunkRowBytes;
      const ptx::Corner at{(chunk + i) * kChunkRowBytes, first_token_ + token, matrix};
      if (pair_ == 1) {
        ptx::load_box(to, *map_, at, ring.full());
      } else {
        ptx::multicast_box(to, *map_, at, ring.full(), 0b11);
      }
    };
    if constexpr (C::kIsWide) {
#pragma unroll 1
      for (int box = rank_; box < count_; box += pair_) fetch_box(0, box * apart_);
    } else {
#pragma unroll
      for (int i = 0; i < C::kXChunks; ++i) fetch_box(i, rank_ * apart_);
    }
  }

 private:
  const CUtensorMap* map_;
  int first_token_, pair_, rank_;
  int tokens_, count_, apart_;
};

template <typename C>
__device__ void produce_x(const Arguments& args, Schedule::Cursor cursor, Ring ring) {
  const int lane = threadIdx.x % 32;
  if (!C::X::kHasScales && lane > 0) return;
  const int pair = args.schedule.deal().pair;
  const int plane_chunks = args.schedule.plane_steps() * C::kStageChunks;
  for (; !cursor.done(); cursor.advance()) {
    const Segment& segment = cursor.segment();
    const cuda::Work& work = segment.work;
    const TokenBoxes<C> boxes(args, work, cursor.rank());
    int chunk = segment.first_step * C::kStageChunks;
    int matrix = work.batch * args.x_matrix_step;
    int left = x_stages_of<C>(args, segment);
    ptx::wait_for_predecessor();
#pragma unroll 1
    for (; left > 0; --left, chunk += C::kXChunks, ring.advance()) {
      if (chunk >= plane_chunks) chunk -= plane_chunks, ++matrix;
      ring.wait_until_empty();
      if (lane == 0) boxes.fetch(ring, chunk, matrix);
      if constexpr (C::X::kHasScales) copy_token_scales<C>(args, work, chunk, ring);
    }
  }
  // The other block's consumers still arrive on these barriers, so this block must stay.
  for (int i = 0; pair > 1 && i < args.layout.x_stages; ++i, ring.advance()) {
    ring.wait_until_empty();
  }
}

// The stored row and column at which a step's stage begins.
template <typename C>
__device__ int2 stage_origin(const Arguments& args, const Segment& segment, int step) {
  const int plane_steps = args.schedule.plane_steps();
  const int k = (step < plane_steps ? step : step - plane_steps) * C::kStageK;
  return C::kTransposed ? int2{k, segment.work.first_row} : int2{segment.work.first_row, k};
}

// A block has nothing to do until its first stage arrives, which later ones would hold up. A stage
// of FP4 then lasts long enough to hide the late start of the second.
template <typename C>
__device__ void let_first_stage_arrive(const Ring& ring, bool& is_first) {
  if constexpr (C::kShape.stage_chunks() == 4 && !C::kIsWide && !C::kTransposed) {
    if (is_first) ring.wait_until_full();
    is_first = false;
  }
}

template <typename C>
__device__ void produce_codes(const Arguments& args, Schedule::Cursor cursor, Ring ring) {
  if (threadIdx.x % 32 > 0) return;
  const auto corner = [&](const Segment& segment, int step, int box) {
    const int2 origin = stage_origin<C>(args, segment, step);
    const int byte = origin.y / 8 * C::W::Element::kBits + box * C::kBoxRowBytes;
    const int matrix = segment.work.batch * args.w_matrix_step;
    return row_view<C>(args).paired ? ptx::Corner{byte, 0, matrix + origin.x / 2}
                                    : ptx::Corner{byte, origin.x, matrix};
  };
  int prefetch = args.schedule.deal().prefetch;
  bool is_first = true;
  for (; !cursor.done(); cursor.advance(), prefetch = 0) {
    const Segment& segment = cursor.segment();
    // The previous kernel may still be writing the weights, which L2 will notice.
#pragma unroll 1
    for (int i = 0; i < min(prefetch, segment.end_step - segment.first_step) * C::kBoxes; ++i) {
      ptx::prefetch_box(args.w_map,
                        corner(segment, segment.first_step + i / C::kBoxes, i % C::kBoxes));
    }
    ptx::wait_for_predecessor();
#pragma unroll 1
    for (int step = segment.first_step; step < segment.end_step; ++step, ring.advance()) {
      ring.wait_until_empty();
      ptx::expect_bytes(ring.full(), C::kCodeBytes);
#pragma unroll
      for (int box = 0; box < C::kBoxes; ++box) {
        ptx::load_box(ring.stage() + box * C::kCodeBytes / C::kBoxes, args.w_map,
                      corner(segment, step, box), ring.full());
      }
      let_first_stage_arrive<C>(ring, is_first);
    }
  }
}

// Scale rows are too short and too loosely aligned for the copy engine, so a lane copies each.
// Past the matrix a stage gets zeros: a stray NaN scale would not be cancelled by zero codes.
template <typename C>
__device__ void produce_scales(const Arguments& args, Schedule::Cursor cursor, Ring ring) {
  using W = typename C::W;
  constexpr int kBytes = C::kScaleBytes;
  constexpr int kOneScale = W::Scale::kBits / 8;
  const Matrix& w = args.params.w;
  const int lane = threadIdx.x % 32;
  const int pitch = args.layout.scale_pitch;
  const int row_bytes = ceil_div<int>(w.columns, W::kBlock) * kOneScale;
  // A stage lies within one row of fp8_block's scales.
  const bool shared =
      W::kBlockRows > 1 || (kOneScale == 4 && !C::kSwapped && w.format == Fp8Block::kId);
  const RowView order = row_view<C>(args);
  static_assert(kOneScale < 4 || C::kShape.scale_rows() == Fp8Block::kBlockRows);
  const int64_t stride = shared ? 0 : w.scales.row_stride;
  bool prefetch = args.schedule.deal().prefetch > 0;
  bool is_first = true;
  const auto for_each_row = [&](const Segment& segment, int step, const auto& action) {
    const int2 origin = stage_origin<C>(args, segment, step);
    const int byte = origin.y / W::kBlock * kOneScale;
    const uint8_t* from = w.scales.row(segment.work.batch, shared ? origin.x / Fp8Block::kBlockRows
                                                                  : origin.x >> order.paired) +
                          static_cast<int>(order.stored(lane)) * stride +
                          (kOneScale == 4 ? byte / 4 * w.scales.column_stride : byte);
    const int rows_left = static_cast<int>(w.rows) - origin.x - lane;
#pragma unroll
    for (int i = 0; i < C::kScaleRows; i += 32, from += (32 >> order.paired) * stride) {
      action(i, from, i < rows_left ? max(row_bytes - byte, 0) : 0);
    }
  };

  for (; !cursor.done(); cursor.advance(), prefetch = false) {
    const Segment& segment = cursor.segment();
    if (prefetch) {
      for_each_row(segment, segment.first_step, [](int, const uint8_t* from, int bytes_left) {
        if (bytes_left > 0) ptx::prefetch_line(from);
      });
    }
    ptx::wait_for_predecessor();
#pragma unroll 1
    for (int step = segment.first_step; step < segment.end_step; ++step, ring.advance()) {
      const uint32_t to = ring.stage() + C::kCodeBytes + lane * pitch;
      ring.wait_until_empty();
      if (kOneScale == 4 || pitch == kBytes) {
        for_each_row(segment, step, [&](int i, const uint8_t* from, int bytes_left) {
          ptx::copy_small<kBytes>(to + i * kBytes, from, min(bytes_left, kBytes));
        });
      } else {
        for_each_row(segment, step, [&](int i, const uint8_t* from, int bytes_left) {
          const int skew = static_cast<int>(reinterpret_cast<uintptr_t>(from) % 4);
          const int wanted = bytes_left > 0 ? min(bytes_left, kBytes) + skew : 0;
#pragma unroll
          for (int at = 0; at <= kBytes; at += 4) {
            ptx::copy_small<4>(to + i * (kBytes + 4) + at, from - skew + at,
                               min(max(wanted - at, 0), 4));
          }
        });
      }
      ptx::arrive_after_copies(ring.full());
      let_first_stage_arrive<C>(ring, is_first);
    }
  }
}

template <typename C>
__device__ void copy_largest_scales(const Arguments& args, const cuda::Work& work, Ticket<C>& to) {
  const uint8_t* from = args.largest_scales + work.batch * args.params.w.rows + work.first_row;
  const int lane = threadIdx.x % 32;
  ptx::wait_for_predecessor();
  uint8_t scales[kRows / 32];
#pragma unroll
  for (int i = 0; i < kRows / 32; ++i) scales[i] = __ldcg(from + min(32 * i + lane, work.rows - 1));
#pragma unroll
  for (int i = 0; i < kRows / 32; ++i) to.largest_scales[32 * i + lane] = scales[i];
}

template <typename C>
__device__ void fill_arrays(const Arguments& args, const cuda::Work& work, float factor,
                            Ticket<C>& ticket) {
  const LinearParams& params = args.params;
  const int lane = threadIdx.x % 32;
  const auto row = [&](int i) {
    return static_cast<int>(row_view<C>(args).stored(work.first_row + min(i, work.rows - 1)));
  };
  const auto token = [&](int i) { return work.first_token + min(i, work.tokens - 1); };
#pragma unroll 1
  for (int i = lane; i < max(kRows, C::kTokens); i += 32) {
    const float row_scale = params.w.global(work.batch, row(i));
    const float token_scale = params.x.global(work.batch, token(i));
    const auto bias = cuda::element_of(params.bias, work.batch, 0, C::kSwapped ? token(i) : row(i));
    if (i < kRows) ticket.row_scales[i] = row_scale;
    if (i < C::kTokens) ticket.token_scales[i] = token_scale * params.alpha * factor;
    if (i < (C::kSwapped ? C::kTokens : kRows)) ticket.biases[i] = bias.value(params.bias.format);
  }
}

// Brings a tile's c, which has 16-bit values, into L2 while the tile is summed.
__device__ __forceinline__ void prefetch_addends(const Matrix& c, const cuda::Work& work) {
#pragma unroll 1
  for (int i = threadIdx.x % 32; i < work.tokens * kWarpgroups; i += 32) {
    const int row = work.first_row + min(i % kWarpgroups * kGroupRows, work.rows - 1);
    ptx::prefetch_line(c.codes.row(work.batch, work.first_token + i / kWarpgroups) + 2 * row);
  }
}

template <typename C>
__device__ void produce_tickets(const Arguments& args, Schedule::Cursor cursor, Rings<C> rings,
                                float factor) {
  const LinearParams& params = args.params;
  const int lane = threadIdx.x % 32;
  for (bool more = true; more; cursor.advance(), rings.tickets.advance()) {
    const Segment& segment = cursor.segment();
    more = !cursor.done();
    const cuda::Work work = own_part<C>(args, segment.work);
    Ticket<C>& ticket = rings.ticket();
    rings.tickets.wait_until_empty();
    if constexpr (C::kFolds) {
      if (more && work.rows > 0) copy_largest_scales<C>(args, work, ticket);
    }
    if (lane == 0) {
      ticket.x_stages = more ? x_stages_of<C>(args, segment) : 0;
      ticket.slot = segment.slot;
      ticket.scale_skew = reinterpret_cast<uintptr_t>(params.w.scales.row(work.batch, 0)) % 4;
      ticket.work = work;
    }
    if (lane == 0 || C::kFolds) ptx::arrive(rings.tickets.full());
    // Consumers write to global memory only what they made from stages, so they need no wait.
    ptx::wait_for_predecessor();
    if (more && segment.slot == kNoSlot && work.rows > 0) {
      if (lane == 0 && args.has_out_map) ptx::prefetch_map(args.out_map);
      fill_arrays<C>(args, work, factor, ticket);
      if (!C::kSwapped && args.has_vectors && params.c.codes.data != nullptr) {
        prefetch_addends(params.c, work);
      }
    }
    ptx::arrive(rings.ticket_arrays().full());
  }
  if (!params.grouped()) return;
#pragma unroll 1
  for (int token = cursor.groups_end() + blockIdx.x; token < params.x.rows; token += gridDim.x) {
    cuda::zero_outputs(params.out, token, 0, static_cast<int>(params.out.columns));
  }
}

}  // namespace mxmm::hopper
