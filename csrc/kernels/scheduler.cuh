// Schedulers say which outputs a block computes; the main loops know nothing else about the grid.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/divisor.cuh"
#include "plan/geometry.h"
#include "plan/params.h"

namespace mxmm::cuda {

// Rows are those of the weight as the product sees it: one for each column of the output.
struct Work {
  int batch;
  int first_token, tokens;
  int first_row, rows;
};

// With groups, a scheduler deals each possible token tile as a batch of its own; see groups.cuh.
inline int64_t dealt_batches(const LinearParams& params, int tile_tokens) {
  return params.grouped() ? most_token_tiles(params.w.batches, params.x.rows, tile_tokens)
                          : params.w.batches;
}
inline int dealt_tokens(const LinearParams& params) {
  return params.grouped() ? 1 : static_cast<int>(params.x.rows);
}

// Tiles of one size. Consecutive blocks go down a band of tokens before they move to the next
// weight rows, so that the blocks in flight share both operands in L2.
class TileScheduler {
 public:
  TileScheduler(const LinearParams& params, int tile_tokens, int tile_rows, int band = kBand)
      : tokens_(dealt_tokens(params)),
        rows_(static_cast<int>(params.n())),
        tile_tokens_(tile_tokens),
        tile_rows_(tile_rows),
        token_tiles_(ceil_div(tokens_, tile_tokens)),
        matrix_tiles_(token_tiles_ * ceil_div(rows_, tile_rows)),
        height_(std::min<uint32_t>(band, token_tiles_)),
        last_height_(token_tiles_ % height_.value()),
        band_tiles_(height_.value() * ceil_div(rows_, tile_rows)),
        blocks_(dealt_batches(params, tile_tokens) * token_tiles_ * ceil_div(rows_, tile_rows)) {}

  int64_t blocks() const { return blocks_; }

  __device__ Work work(uint32_t block) const {
    const uint32_t tile = matrix_tiles_.remainder(block);
    const uint32_t band_start = band_tiles_.quotient(tile) * height_.value();
    const uint32_t in_band = band_tiles_.remainder(tile);
    const Divisor height = band_start + height_.value() <= token_tiles_ ? height_ : last_height_;
    const int token = (band_start + height.remainder(in_band)) * tile_tokens_;
    const int row = height.quotient(in_band) * tile_rows_;
    return {static_cast<int>(matrix_tiles_.quotient(block)), token,
            min(tile_tokens_, tokens_ - token), row, min(tile_rows_, rows_ - row)};
  }

 private:
  static constexpr int kBand = 16;  // token tiles; shorter bands measured no better on an H100
  int tokens_, rows_, tile_tokens_, tile_rows_;
  uint32_t token_tiles_;
  Divisor matrix_tiles_, height_, last_height_, band_tiles_;
  int64_t blocks_;
};

// Weight rows in at most `stripes` runs of whole units, as even as those allow. The longer ones
// come first, so that an SM with two blocks tends to get one of each length. The token tiles of a
// stripe are neighbours and share its weights in L2.
class StripeScheduler {
 public:
  StripeScheduler(const LinearParams& params, int tile_tokens, int unit_rows, int stripes)
      : tokens_(dealt_tokens(params)),
        rows_(static_cast<int>(params.w.rows)),
        tile_tokens_(tile_tokens),
        unit_rows_(unit_rows),
        token_tiles_(ceil_div(tokens_, tile_tokens)),
        stripes_(std::min(stripes, ceil_div(rows_, unit_rows))),
        stripe_units_(ceil_div(rows_, unit_rows) / stripes_),
        longer_stripes_(ceil_div(rows_, unit_rows) % stripes_),
        blocks_(dealt_batches(params, tile_tokens) * token_tiles_ * stripes_) {}

  int64_t blocks() const { return blocks_; }

  __device__ Work work(uint32_t block) const {
    const int token = block % token_tiles_ * tile_tokens_;
    const int stripe = block / token_tiles_ % stripes_;
    const int row = (stripe * stripe_units_ + min(stripe, longer_stripes_)) * unit_rows_;
    const int rows = (stripe_units_ + (stripe < longer_stripes_ ? 1 : 0)) * unit_rows_;
    return {static_cast<int>(block / token_tiles_ / stripes_), token,
            min(tile_tokens_, tokens_ - token), row, min(rows, rows_ - row)};
  }

 private:
  int tokens_, rows_, tile_tokens_, unit_rows_;
  uint32_t token_tiles_, stripes_;
  int stripe_units_, longer_stripes_;
  int64_t blocks_;
};

}  // namespace mxmm::cuda
