// Carries out a Deal: which tiles, and which part of K, each worker gets.
//
//   tiles:    | 0 | 1 | 2 | 3 | 4 | 5        | 6        | 7        |    5 workers, all sharers
//   worker:   | 0 | 1 | 2 | 3 | 4 | 0     |3 | 1    |3|4| 2     |4 |
//   slot:                         | 0     |1 | 2    |3|4| 5     |6 |
//
// Every shared tile is begun by as many leaders, and the other sharers take the tails one after
// another. So the leaders keep in step along K, and find each other's reads in L2.
//
// With groups, tiles are counted through one group after another, and none is shared.
#pragma once

#include <algorithm>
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

// Even shares of the same steps of each shared tile, which are counted through all of those.
struct Shares {
  int first_step;
  cuda::Divisor steps;
  cuda::Divisor numerator, denominator;  // of a share's steps. The planner keeps products in range.
  uint32_t round_up = 0;

  __device__ uint32_t start(int sharer) const {
    return denominator.quotient(sharer * numerator.value() + round_up);
  }
  __device__ int sharer_of(uint32_t step) const {
    return numerator.quotient((step + 1) * denominator.value() - 1);
  }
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
        tile_tokens_(shape.tokens),
        each_leaders_(deal.sharers / std::max(shared_tiles_, 1U)),
        leaders_(each_leaders_ * shared_tiles_) {}

  __host__ __device__ const Deal& deal() const { return deal_; }
  __host__ __device__ int shared_tiles() const { return shared_tiles_; }
  __device__ int plane_steps() const { return plane_steps_; }

  // For the block that is `rank` in its worker.
  __device__ cuda::Work shared_work(int tile, int rank) const {
    return work(whole_tiles_ + tile, rank);
  }
  __device__ int first_slot(int tile, int rank) const {
    return slot(tile * each_leaders_, tile, rank);
  }
  __device__ int last_slot(int tile, int rank) const {
    if (!has_tails()) return slot((tile + 1) * each_leaders_ - 1, tile, rank);
    const Shares& tails = shares_[1];
    return slot(leaders_ + tails.sharer_of((tile + 1) * tails.steps.value() - 1), tile, rank);
  }

  // Walks through this block's segments.
  class Cursor {
   public:
    __device__ Cursor(const Schedule& schedule, const LinearParams& params)
        : schedule_(schedule),
          params_(params),
          tile_(worker()),
          step_(schedule.share_start(worker(), 0)),
          end_(schedule.share_start(worker(), 1)) {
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
        segment_ = {{}, 0, all.steps_, kNoSlot};
        tile_ += all.deal_.workers;
      } else if (step_ < end_) {
        const Shares& shares = all.shares_of(worker());
        const uint32_t shared = shares.steps.quotient(step_);
        const int first = shares.steps.remainder(step_);
        const int count = min(end_ - step_, shares.steps.value() - first);
        const int slot = all.deal_.cluster > 1 ? kNoSlot : all.slot(worker(), shared, rank());
        segment_ = {{}, shares.first_step + first, shares.first_step + first + count, slot};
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
      segment_ = {work, 0, all.steps_, kNoSlot};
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

  int lead_steps() const {
    return static_cast<int>(hopper::lead_steps(deal_.sharers, shared_tiles_, steps_));
  }
  Shares leaders_shares() const {
    const cuda::Divisor steps(lead_steps());
    // Rounding up keeps a cluster's last block, which sends the most, from a longer share.
    return {0, steps, steps, cuda::Divisor(each_leaders_), deal_.cluster - 1U};
  }
  Shares tails_shares() const {
    const uint32_t steps = steps_ - lead_steps();
    return {lead_steps(), cuda::Divisor(steps), cuda::Divisor(steps * shared_tiles_),
            cuda::Divisor(deal_.sharers - leaders_)};
  }

  __device__ bool has_tails() const { return deal_.sharers > leaders_; }
  __device__ const Shares& shares_of(int worker) const {
    return shares_[worker < leaders_ ? 0 : 1];
  }

  // That of the worker, or with `next` of the one after it.
  __device__ uint32_t share_start(int worker, int next) const {
    if (worker >= deal_.sharers) return 0;
    return shares_of(worker).start((worker < leaders_ ? worker : worker - leaders_) + next);
  }

  // A tile's slots are neighbours, in the order of K.
  __device__ int slot(int worker, int tile, int rank) const {
    const Shares& tails = shares_[1];
    const int others = worker >= leaders_ ? (tile + 1) * each_leaders_ - leaders_
                       : has_tails()      ? tails.sharer_of(tile * tails.steps.value())
                                          : 0;
    return (worker + others + tile) * deal_.pair + rank;
  }

  cuda::TileScheduler tiles_;
  Deal deal_;
  int plane_steps_, steps_;
  uint32_t shared_tiles_, whole_tiles_;
  cuda::Divisor tile_tokens_;
  int each_leaders_, leaders_;  // of a shared tile, and of all
  Shares shares_[2]{leaders_shares(), tails_shares()};
};

}  // namespace mxmm::hopper
