// What surrounds the two products of an expert layer, one value at a time, for host and device.
// A route is one of a token's top_k choices. Routes are numbered token by token.
#pragma once

#include <cmath>
#include <cstdint>

#include "formats/matrix.h"

namespace mxmm {

// An expert id in halves, so that a kernel need not wait for one load before it starts the next.
// They are unsigned, which makes negative ids too large as well.
struct Id {
  uint32_t low = UINT32_MAX;
  uint32_t high = 0;
};

struct Routes {
  View ids;  // [tokens, top_k], int64 if `wide` and else int32
  bool wide = false;
  uint32_t tokens = 0;
  uint32_t top_k = 0;
  uint32_t experts = 0;

  MXMM_INLINE uint32_t count() const { return tokens * top_k; }

  MXMM_INLINE const uint32_t* address(uint32_t token, uint32_t slot) const {
    return reinterpret_cast<const uint32_t*>(ids.row(0, token) + slot * ids.column_stride);
  }
  MXMM_INLINE Id id(const uint32_t* address) const { return {address[0], wide ? address[1] : 0}; }

  // Routes are sorted by bucket. Those with no expert, the dead ones, share a last one.
  MXMM_INLINE uint32_t bucket(Id id) const {
    return id.high == 0 && id.low < experts ? id.low : experts;
  }

  // What SortedRoutes::rows holds for a route.
  MXMM_INLINE int32_t marked(uint32_t row, uint32_t bucket) const {
    return static_cast<int32_t>(bucket < experts ? row : ~row);
  }
};

// The routes in the order of their buckets, and within a bucket in their own. All are contiguous.
struct SortedRoutes {
  View x;            // a row for each route: its token's, or zeros if it is dead
  int32_t* offsets;  // where each expert's rows end
  int32_t* rows;     // each route's row, complemented if it is dead
};

// Each token's sum over its routes of weight x row of y.
struct RouteSum {
  Matrix y;
  View rows;       // int32, shaped as `weights`; a route whose row y lacks adds nothing
  Matrix weights;  // [tokens, top_k]

  MXMM_INLINE uint32_t row(int64_t token, int64_t slot) const {
    return *reinterpret_cast<const uint32_t*>(rows.row(0, token) + slot * rows.column_stride);
  }

  template <typename Type>
  MXMM_INLINE float weight(int64_t token, int64_t slot) const {
    return load<Type>(weights.codes.row(0, token), weights.codes.column_stride, slot);
  }

  template <typename Type>
  MXMM_INLINE float at(int64_t token, int64_t column) const {
    float sum = 0;
    for (int64_t slot = 0; slot < weights.columns; ++slot) {
      const uint32_t from = row(token, slot);
      if (from >= y.rows) continue;
      const float factor = weights.format == Format::kBf16   ? weight<BF16>(token, slot)
                           : weights.format == Format::kFp16 ? weight<F16>(token, slot)
                                                             : weight<F32>(token, slot);
      const float value = load<Type>(y.codes.row(0, from), y.codes.column_stride, column);
#ifdef __CUDA_ARCH__
      sum = fmaf(factor, value, sum);
#else
      sum += factor * value;
#endif
    }
    return sum;
  }
};

// Calls `visitor` with the element type of a dense format.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Visitor>
MXMM_INLINE void visit_dense(Format format, const Visitor& visitor) {
  if (format == Format::kBf16) {
    visitor(BF16{});
  } else if (format == Format::kFp16) {
    visitor(F16{});
  } else {
    visitor(F32{});
  }
}

// Rounds `value` into a contiguous row.
template <typename Type>
MXMM_INLINE void store_dense(uint8_t* row, int64_t index, float value) {
  reinterpret_cast<Storage<Type::kBits>*>(row)[index] = Type::encode(value);
}

}  // namespace mxmm
