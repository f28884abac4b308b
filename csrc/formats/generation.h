// The small jobs of generating, round attention, a router and the logits, for host and device. All
// matrices are dense, with contiguous rows that begin at multiples of 16 bytes unless a comment
// says not.
#pragma once

#include <cmath>
#include <cstdint>

#include "formats/matrix.h"

namespace mxmm {

constexpr int kHeadVector = 8;  // values of a head that a thread takes
constexpr int kMaxHeadSize = 32 * kHeadVector;
constexpr int kMaxRouterWidth = 512;
constexpr int kMaxTopK = 32;
constexpr int kMaxCandidates = 128;  // the largest top_k of sampling

// Norms and turns each head of the queries and keys, and puts keys and values into a cache. Value i
// of a head turns with value i + turned / 2, and those from `turned` on stay as they are.
struct Rotation {
  Format format;
  View queries, keys, values;  // a row for each token
  View angles;                 // fp32: for each token its cosines, then its sines
  const float* query_norm;     // a weight for each value of a head, or null for no norm
  const float* key_norm;
  float eps;
  const int32_t* slots;  // each token's row of the cache; one that the cache lacks is not written
  View out, key_cache, value_cache;
  uint32_t tokens, query_heads, key_heads, head_size, turned, cache_rows;
  // With a `group` above 1, a row of `out` has the first query head of each key head, then each
  // one's second, and so on. Attention then takes a group's heads for the tokens of one sequence.
  uint32_t group;
  uint32_t copies;  // the rows of `out` for each token, which are the same

  // A token's tasks are its query heads, copy by copy, then its key heads and its value heads.
  MXMM_INLINE uint32_t tasks() const { return copies * query_heads + 2 * key_heads; }

  struct Task {
    const uint8_t* from;
    uint8_t* to;  // may be null
    const float* norm;
    bool turns;
  };

  MXMM_INLINE Task task(uint32_t token, uint32_t index, uint32_t head_bytes) const {
    const auto at = [&](const View& view, int64_t row, int64_t head) {
      return view.row(0, row) + head * head_bytes;
    };
    if (index < copies * query_heads) {
      const uint32_t head = index % query_heads;
      const uint32_t place = head % group * key_heads + head / group;
      const int64_t row = int64_t{token} * copies + index / query_heads;
      return {at(queries, token, head), at(out, row, place), query_norm, true};
    }
    const uint32_t head = index - copies * query_heads;
    const auto slot = static_cast<uint32_t>(slots[token]);
    const bool fits = slot < cache_rows;
    if (head < key_heads) {
      return {at(keys, token, head), fits ? at(key_cache, slot, head) : nullptr, key_norm, true};
    }
    return {at(values, token, head - key_heads),
            fits ? at(value_cache, slot, head - key_heads) : nullptr, nullptr, false};
  }
};

// Attention over all keys, from its results over some spans of them. Row (token, span, member) of
// `parts` holds that member of each group of heads.
struct Merge {
  Format format;
  View parts;
  View log_sums;  // fp32, [groups, rows of parts], with any strides. Infinite for an empty span.
  View sinks;     // fp32, with any stride: each head's score for attending to nothing. Optional.
  View out;       // [tokens, groups * members * head_size]
  uint32_t tokens, spans, members, groups, head_size;

  MXMM_INLINE int64_t row(uint32_t token, uint32_t span, uint32_t head) const {
    return (int64_t{token} * spans + span) * members + head % members;
  }

  MXMM_INLINE float log_sum(int64_t row, uint32_t head) const {
    const float value = load<F32>(log_sums.row(0, head / members), log_sums.column_stride, row);
    return value == INFINITY ? -INFINITY : value;
  }

  MXMM_INLINE float sink(uint32_t head) const {
    return sinks.data != nullptr ? load<F32>(sinks.data, sinks.column_stride, head) : -INFINITY;
  }
};

// exp(score - largest), which is 0 for a score of -inf even if all are.
MXMM_INLINE float softmax_term(float score, float largest) {
  return score == -INFINITY ? 0 : expf(score - largest);
}

// Each token's top_k experts, best first, with their shares of a softmax over the router's logits.
struct Choice {
  Matrix logits;  // with any strides
  int32_t* ids;
  float* weights;
  uint32_t top_k;
  bool renormalize;  // whether the softmax is over the chosen ones only
};

// Orders logits as numbers, with NaN above all. None gives 0.
MXMM_INLINE uint32_t rank_of(float logit) {
  if (logit != logit) return UINT32_MAX;
  const auto bits = bit_cast<uint32_t>(logit + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

// Each row's next token. Without noise it is the first of the best. With noise it is drawn from the
// softmax over the top_k, which keeps ties, less the worst whose shares add up to at most
// 1 - top_p: the token whose share is the largest multiple of its noise. A row that has no
// softmax gives -1.
struct Pick {
  View logits;  // fp32, [rows, tokens], with any strides
  View noise;   // likewise, or null
  int64_t* out;
  uint32_t rows, tokens, top_k;
  float coldness;  // 1 / temperature
  float cut;       // 1 - top_p

  struct Candidate {
    float logit;
    uint32_t token;

    // In an ascending, stable sort.
    MXMM_INLINE bool is_after(const Candidate& other) const {
      return logit > other.logit || (logit == other.logit && token > other.token);
    }
  };

  MXMM_INLINE float logit(uint32_t row, uint32_t token) const {
    return load<F32>(logits.row(0, row), logits.column_stride, token);
  }

  MXMM_INLINE float term(float logit, float best) const { return expf((logit - best) * coldness); }

  // The largest key has the largest value, and among equals the first token.
  MXMM_INLINE static uint64_t key(float value, uint32_t token) {
    return uint64_t{rank_of(value)} << 32 | ~token;
  }
  MXMM_INLINE static uint32_t token_of(uint64_t key) { return ~static_cast<uint32_t>(key); }

  MXMM_INLINE uint64_t draw(uint32_t row, uint32_t token, float term) const {
    return key(term / load<F32>(noise.row(0, row), noise.column_stride, token), token);
  }
};

}  // namespace mxmm
