#pragma once

#include <cstdint>

namespace mxmm::hopper {

// Which outputs a consumer's two fragment rows are. A transposing load hands a lane 16 bits of each
// stored row, so its outputs are then neighbours; with 4-bit codes two warps share those bits.
enum class RowOrder : uint8_t { kPlain, kByteCodes, kNibbleCodes };

__device__ __forceinline__ int output_row(RowOrder order, int thread, int which) {
  const int warp = thread / 32;
  const int g = thread % 32 / 4;
  if (order == RowOrder::kPlain) return warp * 16 + g + 8 * which;
  if (order == RowOrder::kByteCodes) return warp * 16 + 2 * g + which;
  return warp / 2 * 32 + 4 * g + warp % 2 * 2 + which;
}

}  // namespace mxmm::hopper
