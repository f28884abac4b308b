#pragma once

#include "kernels/quantize/codecs.cuh"

namespace mxmm::cuda {

// The codes of one chunk of a row. FP6 chunks start within words, so those come in two steps: the
// words that hold them, and then a shift.
template <typename Element, int Count>
struct Codes {
  using Stored = Chunk<Element, Count>;
  static constexpr int kAlignment = Element::kBits == 6 ? 4 : Stored::kBytes;

  __device__ __forceinline__ void load(const uint8_t* row, uint32_t chunk) {
    if constexpr (Element::kBits == 6) {
      const auto* words = reinterpret_cast<const uint32_t*>(row);
      const uint32_t byte = chunk * Stored::kBytes;
      raw = {words[byte / 4], words[(byte + Stored::kBytes - 1) / 4]};
    } else {
      raw = reinterpret_cast<const Stored*>(row)[chunk];
    }
  }

  __device__ __forceinline__ auto aligned(uint32_t chunk) const {
    if constexpr (Element::kBits == 6) {
      const uint32_t shift = chunk * Stored::kBytes % 4 * 8;
      return Chunk<Element, 8>{{__funnelshift_r(raw.x, raw.y, shift), raw.y >> shift}};
    } else {
      return raw;
    }
  }

  std::conditional_t<Element::kBits == 6, uint2, Stored> raw;
};

}  // namespace mxmm::cuda
