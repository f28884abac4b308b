// Writes a weight with byte scales as FP8, under a power of two for each row. A warp takes a run of
// a row, and a lane 16 codes at a time, which it scales in fp16 as hopper/operands/folding.cuh
// does.
#include "kernels/detours/detours.h"
#include "kernels/divisor.cuh"
#include "kernels/launch.cuh"
#include "kernels/quantize/chunks.cuh"
#include "ptx/grid.cuh"

namespace mxmm::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpLanes;
constexpr int kChunk = 16;
constexpr int kSteps = 4;

template <typename F>
class Folder {
  using Code = typename F::Element;
  static constexpr bool kIsMx = std::is_same_v<typename F::Scale, E8M0>;
  // What a row's largest scale, rounded down to a power of two, is taken to.
  static constexpr float kLift = !kIsMx                       ? 32
                                 : std::is_same_v<Code, E2M1> ? 64
                                 : std::is_same_v<Code, E2M3> ? 2
                                 : std::is_same_v<Code, E3M2> ? 8
                                                              : 1;

 public:
  using Codes = Chunk<Code, kChunk>;

  __device__ explicit Folder(uint32_t largest_byte) {
    largest_ = Native<typename F::Scale>::decode(largest_byte);
    base_ = fmaxf(bit_cast<float>(bit_cast<uint32_t>(largest_) & 0x7f800000),
                  kIsMx ? 0x1p-127F : 0x1p-9F);
    inverse_ = __frcp_rn(base_);
  }

  // A NaN scale spoils its row.
  __device__ float row_scale() const { return is_finite(largest_) ? base_ / kLift : largest_; }

  __device__ uint4 fold(const Codes& codes, uint32_t scale_byte) const {
    float exact = Native<typename F::Scale>::decode(scale_byte) * inverse_ * kLift;
    if (kIsMx) exact = fmaxf(exact, 0x1p-24F);  // zero would turn e5m2's Inf into NaN
    const uint32_t multiplier = as_bits(__float2half2_rn(exact));
    const uint2 first = fold_eight(codes, 0, multiplier);
    const uint2 second = fold_eight(codes, 1, multiplier);
    return {first.x, first.y, second.x, second.y};
  }

 private:
  __device__ static uint2 fold_eight(const Codes& codes, int index, uint32_t multiplier) {
    uint32_t pairs[4];
    if constexpr (Code::kBits == 4) {
      unpack_e2m1<F16>(codes.words[index], pairs);
    } else if constexpr (Code::kBits == 6) {
      unpack_fp6<Code, F16>(codes.words, index, pairs);
    } else {
      unpack_fp8<Code, F16>({codes.words[2 * index], codes.words[2 * index + 1]}, pairs);
    }
#pragma unroll
    for (uint32_t& pair : pairs) {
      if constexpr (Code::kBits < 8) {
        pair = multiply_pairs<F16>(pair, power_of_two_pair<F16>(kDeficitOf<Code, F16>));
      }
      pair = multiply_pairs<F16>(pair, multiplier);
    }
    const uint32_t low = narrow_to_fp8<Code>(pairs[0], pairs[1]);
    const uint32_t high = narrow_to_fp8<Code>(pairs[2], pairs[3]);
    if constexpr (Code::kBits == 8) return {low, high};
    return {ptx::prmt(low, high, 0x6420), ptx::prmt(low, high, 0x7531)};
  }

  float largest_, base_, inverse_;
};

template <typename Codes>
__device__ __forceinline__ Codes load_codes(const uint8_t* from, int64_t stride, bool vectors) {
  if (vectors) return *reinterpret_cast<const Codes*>(from);
  Codes codes{};
#pragma unroll
  for (uint32_t& word : codes.words) {
#pragma unroll 1
    for (int i = 0; i < 4; ++i, from += stride) word |= uint32_t{*from} << 8 * i;
  }
  return codes;
}

template <typename F>
__global__ void __launch_bounds__(kThreads)
    fold_kernel(const Matrix from, const View largest, const Matrix to, const Divisor runs,
                const Divisor rows, bool vectors) {
  using Codes = typename Folder<F>::Codes;
  const uint32_t warp = blockIdx.x * kWarps + threadIdx.x / kWarpLanes;
  const uint32_t batch = rows.quotient(runs.quotient(warp));
  const uint32_t row = rows.remainder(runs.quotient(warp));
  const uint32_t first = runs.remainder(warp) * kSteps * kWarpLanes + threadIdx.x % kWarpLanes;
  const auto chunks = static_cast<uint32_t>(from.columns) / kChunk;
  ptx::release_successor();
  ptx::wait_for_predecessor();
  if (batch >= from.batches) return;
  if constexpr (kHasFp8Conversions) {
    // Nothing is decoded until every load is on its way.
    const uint32_t largest_byte = *largest.row(batch, row);
    Codes codes[kSteps];
    uint32_t scales[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t chunk = min(first + step * kWarpLanes, chunks - 1);
      const int64_t stride = from.codes.column_stride;
      codes[step] = load_codes<Codes>(from.codes.row(batch, row) + chunk * Codes::kBytes * stride,
                                      stride, vectors);
      scales[step] =
          from.scales.row(batch, row)[chunk / (F::kBlock / kChunk) * from.scales.column_stride];
    }
    const Folder<F> folder(largest_byte);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t chunk = first + step * kWarpLanes;
      const uint4 folded = folder.fold(codes[step], scales[step]);
      if (chunk < chunks) reinterpret_cast<uint4*>(to.codes.row(batch, row))[chunk] = folded;
    }
    if (first == 0) {
      *reinterpret_cast<float*>(to.global_scale.row(batch, row)) =
          folder.row_scale() * from.global(batch, row);
    }
  }
}

}  // namespace

void fold(const Queue& queue, const Matrix& from, const View& largest, const Matrix& to) {
  const auto runs = ceil_div<uint32_t>(from.columns, kSteps * kWarpLanes * kChunk);
  const Grid grid{ceil_div<int64_t>(from.batches * from.rows * runs, kWarps), kThreads, 0, true};
  visit(from.format, [&](auto format) {
    using F = decltype(format);
    if constexpr (F::Scale::kBits == 8) {
      const bool vectors = has_vector_rows(from, kChunk, alignof(typename Folder<F>::Codes));
      launch<fold_kernel<F>>(queue, grid, from, largest, to, Divisor(runs), Divisor(from.rows),
                             vectors);
    }
  });
}

}  // namespace mxmm::cuda
