// What the op layer hands to a back end. Everything here has been checked.
#pragma once

#include <algorithm>
#include <cstdint>

#include "formats/matrix.h"

namespace mxmm {

// The packed formats that a product can be written in.
MXMM_INLINE constexpr bool is_packed_output(Format format) {
  return format == Format::kNvfp4 || format == Format::kMxfp4 || format == Format::kMxfp8;
}

// out[b, m, n] = sum over k of x[b, m, k] w[b, n, k], times both global scales and alpha, plus
// bias[n], plus beta c[b, m, n].
struct LinearParams {
  Matrix x;
  Matrix w;
  Matrix bias;  // dense, one row; codes.data is null without a bias
  // Contiguous. A packed one gets what quantize's default recipe makes of the fp32 result.
  Matrix out;
  // The sum takes w[b, k, n], so w's blocks lie across it and its row scales along it. `w` still
  // describes the bytes as they are stored.
  bool transposed = false;
  float alpha = 1;
  float beta = 0;
  Matrix c;  // dense, of the output's shape; codes.data is null without it
  // Where present, cumulative int32 ends as [1][1][w.batches]: w's batch b multiplies only the rows
  // from the greatest earlier end to its own, within x. Rows past them all get zeros. x and out are
  // then one matrix, with a batch stride of 0, and the bias has a row for each batch.
  View offsets;

  MXMM_INLINE bool grouped() const { return offsets.data != nullptr; }
  MXMM_INLINE int64_t n() const { return transposed ? w.columns : w.rows; }
  MXMM_INLINE int64_t k() const { return x.columns; }
  // Whether the epilogue has nothing to do after the bias but to round.
  MXMM_INLINE bool is_plain() const {
    return c.codes.data == nullptr && !is_packed_output(out.format);
  }
};

// The most tiles that `groups` groups and the rows past them can cut `tokens` rows into.
constexpr int64_t most_token_tiles(int64_t groups, int64_t tokens, int tile_tokens) {
  const int64_t begun = std::min(groups + 1, tokens);
  return begun + (tokens - begun) / tile_tokens;
}

}  // namespace mxmm
