// Weights that the tensor cores take as they are: dense ones, and FP8 against FP8.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/hopper/operands/operand.cuh"

namespace mxmm::hopper {

template <typename C>
class PlainOperand {
 public:
  static constexpr RowOrder kOrder = RowOrder::kPlain;
  static constexpr float kFactor = 1;

  __device__ void aim(const Arguments& args, const Ticket<C>& ticket) {
    codes_ = swizzled(threadIdx.x / 32 * 16 + threadIdx.x % 16, threadIdx.x % 32 / 16 * 16);
    scales_ = scale_row_offset(args, ticket, fragment_row());
  }

  struct Loaded {};

  __device__ void decode_half(uint32_t stage, int, int half, Loaded, Fragments& to) const {
#pragma unroll
    for (int step = 2 * half; step < 2 * half + 2; ++step) {
      const uint4 v = ptx::ldmatrix(stage + (codes_ ^ 32 * step));
      to.a[step][0] = v.x, to.a[step][1] = v.y, to.a[step][2] = v.z, to.a[step][3] = v.w;
    }
    if (C::W::kHasScales && (half == 0 || C::W::kBlockRows == 1)) {
      to.scales[half] = ptx::load_shared<uint32_t>(stage + scales_ + half * 8 * sizeof(float));
    }
  }

  __device__ void decode(uint32_t stage, int index, Fragments& to) const {
    decode_half(stage, index, 0, {}, to);
    decode_half(stage, index, 1, {}, to);
  }

  __device__ static float scale(const Fragments& of, int r) {
    return C::W::kHasScales ? __uint_as_float(of.scales[C::W::kBlockRows == 1 ? r : 0]) : 1;
  }

 private:
  uint32_t codes_, scales_;
};

}  // namespace mxmm::hopper
