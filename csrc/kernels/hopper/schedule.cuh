// Carries out a Deal: which tiles, and which part of K, each worker gets.
//
//   tiles:    | 0 | 1 | 2 | 3 | 4       | 5       | 6       |      4 workers, all of them sharers
//   worker:   | 0 | 1 | 2 | 3 | 0    | 1  | 1  | 2  | 2 | 3    |
//   slot:                     | 0    | 1  | 2  | 3  | 4 | 5    |   worker + shared tile
//
// With groups, tiles are counted through one group after another, and none is shared.
#pragma once

#include <cstdint>

#include "kernels/groups.cuh"
#include "plan/hopper_geometry.h"

namespace mxmm::hopper {

constexpr int kNoSlot = -1;

// A block's part of a tile. A step is one weight stage; each plane of x has its own run of them.
struct Segment {
  cuda::Work work;  // `rows` is 0 or less where a pair's second block lies past the end
  int first_step, end_step;
  int slot;  // where partial sums go for the summing kernel, or kNoSlot
};

class Schedule {
 public:
  Schedule(const LinearParams& params, const Shape& shape, const Deal& deal, int planes)
      : tiles_(params, shape.tokens, kRows * deal.pair, deal.band),
        deal_(deal),
        plane_steps_(static_cast<int>(ceil_div<int64_t>(params.k(), shape.stage_k()))),
        steps_(plane_steps_ * planes),
        shared_tiles_(deal.shared_tiles(tiles_.blocks())),
        whole_tiles_(tiles_.blocks() - shared_tiles_),
        // Clusters cancel the tiles from this ratio, since they may have any number of them.
        shared_steps_((deal.cluster > 1 ? 1 : shared_tiles_) * steps_.value()),
        sharers_(deal.cluster > 1 ? deal.cluster : deal.sharers),
        tile_tokens_(shape.tokens),
        round_up_(deal.cluster - 1) {}

  __host__ __device__ const Deal& deal() const { return deal_; }
  __host__ __device__ int shared_tiles() const { return shared_tiles_; }
  __device__ int plane_steps() const { return plane_steps_; }

  // For the block that is `rank` in its worker.
  __device__ cuda::Work shared_work(int tile, int rank) const {
    return work(whole_tiles_ + tile, rank);
  }
  __device__ int first_slot(int tile, int rank) const {
    return slot(sharer_of(tile * steps_.value()), tile, rank);
  }
  __device__ int last_slot(int tile, int rank) const {
    return slot(sharer_of((tile + 1) * steps_.value() - 1), tile, rank);
  }

  // Walks through this block's segments.
  class Cursor {
   public:
    __device__ Cursor(const Schedule& schedule, const LinearParams& params)
        : schedule_(schedule),
          params_(params),
          tile_(worker()),
          step_(schedule.share_start(worker())),
          end_(schedule.share_start(worker() + 1)) {
      if (params.grouped()) {
        segment_.work.batch = -1;
        ptx::wait_for_predecessor();
      }
      advance();
    }

    __device__ bool done() const { return done_; }
    __device__ const Segment& segment() const { return segment_; }

    __device__ void advance() {
      const Schedule& all = schedule_;
      if (params_.grouped()) {
        advance_in_groups();
        return;
      }
      uint32_t tile = tile_;
      if (tile < all.whole_tiles_) {
        segment_ = {{}, 0, static_cast<int>(all.steps_.value()), kNoSlot};
        tile_ += all.deal_.workers;
      } else if (step_ < end_) {
        const uint32_t shared = all.steps_.quotient(step_);
        const int first = all.steps_.remainder(step_);
        const int count = min(end_ - step_, all.steps_.value() - first);
        const int slot = all.deal_.cluster > 1 ? kNoSlot : all.slot(worker(), shared, rank());
        segment_ = {{}, first, first + count, slot};
        step_ += count;
        tile = all.whole_tiles_ + shared;
      } else {
        done_ = true;
        return;
      }
      segment_.work = all.work(tile, rank());
    }

    // Once done, the first token that no group has.
    __device__ int groups_end() const { return end_; }

    __device__ int rank() const { return blockIdx.x & (schedule_.deal_.pair - 1); }

   private:
    __device__ int worker() const { return blockIdx.x >> (schedule_.deal_.pair - 1); }

    __device__ void advance_in_groups() {
      const Schedule& all = schedule_;
      const auto rows = static_cast<uint32_t>(params_.n());
      int group = segment_.work.batch;
      uint32_t token_tiles = 0;
#pragma unroll 1
      for (; !done_;
           step_ = end_, end_ = max(static_cast<int>(end_), cuda::group_end(params_, ++group))) {
        token_tiles = all.tile_tokens_.quotient(end_ - step_ + all.tile_tokens_.value() - 1);
        const uint32_t tiles =
            token_tiles *
            ((ceil_div<uint32_t>(rows, kRows) + all.deal_.pair - 1) >> (all.deal_.pair - 1));
        if (tile_ < tiles) break;
        tile_ -= tiles;
        done_ = group + 1 == params_.w.batches;
        if (done_) break;
      }
      if (done_) return;
      // Wide tiles take time by their tokens, but never much less than half, so they share evenly.
      uint32_t each = all.tile_tokens_.value();
      if (each > kMostNarrowTokens) each = min(each, ((end_ - step_ - 1) / token_tiles | 15) + 1);
      const int token = step_ + tile_ % token_tiles * each;
      const int row = (tile_ / token_tiles * all.deal_.pair + rank()) * kRows;
      const cuda::Work work{group, token, static_cast<int>(min(end_ - token, each)), row,
                            min(static_cast<int>(rows) - row, kRows)};
      segment_ = {work, 0, static_cast<int>(all.steps_.value()), kNoSlot};
      tile_ += all.deal_.workers;
    }

    const Schedule& schedule_;
    const LinearParams& params_;
    // With groups these are a tile of the current group, and that group's range of tokens. Some
    // producers have no registers for more.
    uint32_t tile_, step_, end_;
    Segment segment_{};
    bool done_ = false;
  };

 private:
  __device__ cuda::Work work(uint32_t tile, int rank) const {
    cuda::Work work = tiles_.work(tile);
    work.first_row += rank * kRows;
    work.rows = min(work.rows - rank * kRows, kRows);
    return work;
  }

  // Steps are counted through all the shared tiles. The planner keeps these products in range.
  __device__ uint32_t share_start(int worker) const {
    return sharers_.quotient(min(worker, deal_.sharers) * shared_steps_.value() + round_up_);
  }
  __device__ int sharer_of(uint32_t step) const {
    return shared_steps_.quotient((step + 1) * deal_.sharers - 1);
  }
  __device__ int slot(int worker, int tile, int rank) const {
    return (worker + tile) * deal_.pair + rank;
  }

  cuda::TileScheduler tiles_;
  Deal deal_;
  int plane_steps_;
  cuda::Divisor steps_;
  uint32_t shared_tiles_, whole_tiles_;
  cuda::Divisor shared_steps_, sharers_, tile_tokens_;
  uint32_t round_up_;  // keeps a cluster's last block, which sends the most, from a longer share
};

}  // namespace mxmm::hopper
