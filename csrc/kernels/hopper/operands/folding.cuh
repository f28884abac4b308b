// MXFP4 against FP8 x. The largest of a chunk's four scales multiplies the chunk's sums; each code
// becomes the e4m3 nearest to code x 2^6 x its scale / the largest. That is exact while the scales
// lie within 2^14 of each other. x is interleaved, so that lane t takes all of block t.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/hopper/operands/operand.cuh"

namespace mxmm::hopper {

template <typename C>
class FoldingOperand {
  static constexpr int kLift = 6;  // 6 x 2^6 is the most that e4m3 holds

 public:
  static constexpr RowOrder kOrder = RowOrder::kPlain;
  static constexpr float kFactor = 1.0F / (1 << kLift);

  // Entry d holds the eight magnitudes for a block that lies d binades below the largest.
  __device__ static void fill_table(uint32_t table) {
    if (threadIdx.x >= kFoldEntries * 8) return;
    const float value = E2M1::decode(threadIdx.x % 8) * power_of_two(kLift - threadIdx.x / 8);
    ptx::store_shared<uint8_t>(table + threadIdx.x, E4M3::encode(value));
  }

  __device__ explicit FoldingOperand(uint32_t table) : table_(table) {}

  __device__ void aim(const Arguments& args, const Ticket<C>& ticket) {
    const int t = threadIdx.x % 4;
    codes_ = swizzled(fragment_row(), 16 * t);
    scales_ = scale_row_offset(args, ticket, fragment_row()) + t;
    eight_rows_ = 8 * args.layout.scale_pitch;
  }

  struct Loaded {
    uint2 entries[2];
  };

  __device__ void decode_half(uint32_t stage, int index, int r, Loaded& loaded,
                              Fragments& to) const {
    const auto v = ptx::load_shared<uint4>(stage + r * 8 * kChunkRowBytes + (codes_ ^ 64 * index));
    if (r == 0) {
      // One row in each half of a word.
      const uint32_t own =
          ptx::load_shared<uint8_t>(stage + scales_ + 4 * index) +
          (ptx::load_shared<uint8_t>(stage + eight_rows_ + scales_ + 4 * index) << 16);
      uint32_t largest = own;
#pragma unroll
      for (int i = 1; i < 4; ++i) largest = __vmaxu2(largest, __shfl_xor_sync(~0U, own, i));
      const uint32_t below = __vminu2(largest - own, (kFoldEntries - 1) * 0x10001) * 8;
      loaded.entries[0] = ptx::load_shared<uint2>(table_ + (below & 0xffff));
      loaded.entries[1] = ptx::load_shared<uint2>(table_ + (below >> 16));
      to.scales[0] = cuda::unpack_e8m0_pair(largest);
    }
    const uint2 entry = loaded.entries[r];
    const uint32_t words[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint32_t magnitudes = words[step] & 0x77777777;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t signs = ptx::prmt(words[step] << 4, words[step], half ? 0x7362 : 0x5140);
        to.a[step][2 * half + r] = ptx::select_bits(
            0x80808080, signs, ptx::prmt(entry.x, entry.y, magnitudes >> 16 * half));
      }
    }
  }

  __device__ static float scale(const Fragments& of, int r) {
    return __uint_as_float(r ? of.scales[0] & 0xffff0000 : of.scales[0] << 16);
  }

 private:
  uint32_t table_, codes_, scales_, eight_rows_;
};

}  // namespace mxmm::hopper
