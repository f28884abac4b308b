// Rewrites an operand for a detour. A block takes a row, and a thread chunks of 8 columns.
//
// One kernel takes anything, with formats as run-time values. Weights that are rescaled must move
// at the memory's speed, so each format also has a kernel for aligned rows that fit a block's
// registers.
#include <algorithm>
#include <cfloat>

#include "kernels/detours/detours.h"
#include "kernels/linear.h"
#include "kernels/quantize/chunks.cuh"
#include "kernels/quantize/codes.cuh"
#include "kernels/quantize/dequantize.h"
#include "ptx/grid.cuh"

namespace mxmm::cuda {
namespace {

constexpr int kMaxThreads = 256;
constexpr int kChunk = 8;
constexpr int kSteps = 2;
constexpr int kHeldThreads = 512;
constexpr int kHeldSteps = 8;
using Values = float[kChunk];

enum class ScaleType : uint8_t { kNone, kE8m0, kE4m3, kFp32 };

struct Config {
  Format element;  // one of the formats that have these codes
  ScaleType scale;
  int block_log2, block_rows_log2;
  int chunks, blocks;  // in a row
  bool vectors;
  float lift;  // what the largest scale, rounded down to a power of two, is taken to
  float safe;  // a multiplier from which on fp16 loses nothing of any code
};

template <typename F>
constexpr bool kStandsForElement =
    !F::kHasScales || (F::Element::kBits < 8 && std::is_same_v<typename F::Scale, E8M0>);

__device__ __forceinline__ float scale_at(const Config& config, const View& scales,
                                          const uint8_t* row, uint32_t block) {
  if (config.scale == ScaleType::kNone) return 1;
  const uint8_t* at = row + block * scales.column_stride;
  if (config.scale == ScaleType::kFp32) return *reinterpret_cast<const float*>(at);
  return config.scale == ScaleType::kE8m0 ? E8M0::decode(*at) : Native<E4M3>::decode(*at);
}

// With zeros past the row's `columns`.
template <typename Element>
__device__ __forceinline__ Chunk<Element, kChunk> load_codes(const uint8_t* row, int64_t stride,
                                                             uint32_t chunk, int columns,
                                                             bool vectors) {
  using Codes = Chunk<Element, kChunk>;
  using Item = Storage<std::max(Element::kBits, 8)>;
  constexpr int kItems = Codes::kBytes / sizeof(Item);
  const uint8_t* from = row + int64_t{chunk} * kItems * stride;
  const int count = min(columns - static_cast<int>(chunk) * kChunk, kChunk);
  Codes codes{};
  if (vectors && count == kChunk) {
    if constexpr (Element::kBits != 6) return *reinterpret_cast<const Codes*>(from);
    const auto* halves = reinterpret_cast<const uint16_t*>(from);
    if constexpr (Element::kBits == 6) return {{halves[0] | uint32_t{halves[1]} << 16, halves[2]}};
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (i * kChunk >= count * kItems) break;
    const uint32_t item = *reinterpret_cast<const Item*>(from + i * stride);
    codes.words[i * sizeof(Item) / 4] |= item << i * sizeof(Item) % 4 * 8;
  }
  return codes;
}

// Inf and NaN scales are themselves in fp16, under any power of two.
__device__ __forceinline__ float searched(float largest, float scale) {
  return larger_magnitude(largest, finite_or_zero(scale));
}

__device__ float block_max(float value) {
  __shared__ float maxima[kHeldThreads / kWarpLanes];
  value = warp_max(value);
  if (threadIdx.x % kWarpLanes == 0) maxima[threadIdx.x / kWarpLanes] = value;
  __syncthreads();
  return warp_max(maxima[min(threadIdx.x % kWarpLanes, blockDim.x / kWarpLanes - 1)]);
}

__global__ void __launch_bounds__(kMaxThreads)
    find_largest(const __grid_constant__ Rewrite job, const Config config) {
  constexpr int kWarps = kMaxThreads / kWarpLanes;
  const Matrix& from = job.from;
  const auto rows = static_cast<uint32_t>(from.rows);
  ptx::release_successor();
  ptx::wait_for_predecessor();
  float largest = 0;
#pragma unroll 1
  for (uint32_t index = blockIdx.x * kWarps + threadIdx.x / kWarpLanes; index < from.batches * rows;
       index += kLargestParts * kWarps) {
    const uint8_t* scales = from.scales.row(index / rows, index % rows >> config.block_rows_log2);
    const float factor = job.with_row_scales ? from.global(index / rows, index % rows) : 1;
#pragma unroll 4
    for (int block = threadIdx.x % kWarpLanes; block < config.blocks; block += kWarpLanes) {
      largest = searched(largest, scale_at(config, from.scales, scales, block) * factor);
    }
  }
  largest = block_max(largest);
  if (threadIdx.x == 0) job.largest[blockIdx.x] = largest;
}

__device__ __forceinline__ float cut_to_bf16(float value) {
  return bit_cast<float>(bit_cast<uint32_t>(value) & 0xffff0000U);
}

// The first plane is cut, since rounding could overflow. It is zero only if the value is, so that
// its sum alone says what Inf and NaN in either operand give.
__device__ __forceinline__ void store_planes(uint8_t* to, int64_t plane_stride, Values& values) {
  Values second;
  Values third;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const float value = finite_or_zero(values[i]);
    float first = cut_to_bf16(value);
    if (first == 0 && value != 0) first = copysignf(0x1p-133F, value);
    const float rest = __fmul_rn(value - first, kSecondPlaneLift);
    second[i] = __bfloat162float(__float2bfloat16_rn(rest));
    third[i] = __fmul_rn(rest - second[i], kThirdPlaneLift);
    if (is_finite(values[i])) values[i] = first;
  }
  using Plane = Chunk<BF16, kChunk>;
  *reinterpret_cast<Plane*>(to) = Plane::of(values);
  *reinterpret_cast<Plane*>(to + plane_stride) = Plane::of(second);
  *reinterpret_cast<Plane*>(to + 2 * plane_stride) = Plane::of(third);
}

template <typename Element>
__device__ __forceinline__ void store(uint8_t* row, uint32_t chunk, const Values& values) {
  reinterpret_cast<Chunk<Element, kChunk>*>(row)[chunk] = Chunk<Element, kChunk>::of(values);
}

__device__ __forceinline__ bool loses_in_fp16(const Values& values, float tolerance) {
  const auto halves = Chunk<F16, kChunk>::of(values);
  bool lost = false;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    lost |= fabsf(halves[i] - values[i]) > tolerance * fabsf(values[i]);
  }
  return lost;
}

// A block's row, and the power of two under which it is written.
class Row {
 public:
  __device__ Row(const Rewrite& job, const Config& config)
      : job_(job),
        config_(config),
        batch_(blockIdx.x / static_cast<uint32_t>(job.from.rows)),
        index_(blockIdx.x % static_cast<uint32_t>(job.from.rows)) {}

  __device__ const uint8_t* codes() const { return job_.from.codes.row(batch_, index_); }
  __device__ const uint8_t* scales() const {
    return job_.from.scales.row(batch_, index_ >> config_.block_rows_log2);
  }
  __device__ uint8_t* target() const { return job_.to.codes.row(batch_, index_); }
  __device__ const uint8_t* column_scale(int column) const {
    return job_.column_scales.row(batch_, column);
  }

  __device__ void load_global_scale() { global_ = job_.from.global(batch_, index_); }
  __device__ float factor() const { return job_.with_row_scales ? global_ : 1; }

  // The thread's share of what find_largest left.
  __device__ float shared_largest() const {
    float largest = 0;
#pragma unroll
    for (int i = threadIdx.x % kWarpLanes; i < kLargestParts; i += kWarpLanes) {
      largest = fmaxf(largest, job_.largest[i]);
    }
    return largest;
  }

  // All threads call, each with the largest scale that it has seen.
  __device__ void choose_power(float largest) {
    largest = block_max(largest);
    // Blocks of zeros have the least scale there is, which would underflow under a global scale.
    const float base = fmaxf(bit_cast<float>(bit_cast<uint32_t>(largest) & 0x7f800000), 0x1p-80F);
    inverse_ = __frcp_rn(base);
    if (threadIdx.x > 0 || (job_.largest != nullptr && index_ > 0)) return;
    const float outer = job_.with_row_scales ? 1 : global_;
    const float scale = base / config_.lift * outer;
    *reinterpret_cast<float*>(job_.to.global_scale.row(batch_, index_)) = scale;
    lost = outer != 0 && is_finite(outer) && (!is_finite(scale) || fabsf(scale) < FLT_MIN);
  }

  // Too small a one is raised, so that the loss shows.
  __device__ float multiplier(float scale) const {
    constexpr float kLeast = 0x1p-60F;
    const float exact = scale * factor() * inverse_ * config_.lift;
    return fabsf(exact) < kLeast && scale != 0 && factor() != 0 ? kLeast : exact;
  }

  // All threads call.
  __device__ void report() const {
    if (job_.inexact == nullptr) return;
    const bool any = __syncthreads_or(static_cast<int>(lost)) != 0;
    if (threadIdx.x == 0) job_.inexact[blockIdx.x] = any ? 1 : 0;
  }

  bool lost = false;

 private:
  const Rewrite& job_;
  const Config& config_;
  uint32_t batch_, index_;
  float global_ = 1, inverse_ = 1;
};

template <typename F>
__global__ void __launch_bounds__(kHeldThreads)
    rescale_held_rows(const __grid_constant__ Rewrite job, const __grid_constant__ Config config) {
  Row row(job, config);
  const auto chunk_at = [&](int step) -> int { return threadIdx.x + step * blockDim.x; };
  ptx::release_successor();
  ptx::wait_for_predecessor();

  // Nothing is decoded until every load is on its way.
  row.load_global_scale();
  Codes<typename F::Element, kChunk> codes[kHeldSteps];
  uint32_t bits[kHeldSteps] = {};
#pragma unroll
  for (int step = 0; step < kHeldSteps; ++step) {
    const uint32_t chunk = min(chunk_at(step), config.chunks - 1);
    codes[step].load(row.codes(), chunk);
    if constexpr (F::kHasScales) {
      bits[step] = *reinterpret_cast<const Storage<F::Scale::kBits>*>(
          row.scales() + chunk / (F::kBlock / kChunk) * job.from.scales.column_stride);
    }
  }
  float largest = job.largest != nullptr ? row.shared_largest() : 0;
  float scales[kHeldSteps];
#pragma unroll
  for (int step = 0; step < kHeldSteps; ++step) {
    scales[step] = 1;
    if constexpr (F::kHasScales) scales[step] = Native<typename F::Scale>::decode(bits[step]);
    if (job.largest == nullptr) largest = searched(largest, scales[step]);
  }
  row.choose_power(largest);
#pragma unroll
  for (int step = 0; step < kHeldSteps; ++step) {
    if (chunk_at(step) >= config.chunks) break;
    const float multiplier = row.multiplier(scales[step]);
    const auto chunk = codes[step].aligned(chunk_at(step));
    Values values;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = chunk[i] * multiplier;
    store<F16>(row.target(), chunk_at(step), values);
    if (fabsf(multiplier) < config.safe) row.lost |= loses_in_fp16(values, job.tolerance);
  }
  row.report();
}

// Decodes a chunk of codes at each of `chunks`.
__device__ __forceinline__ void load_values(const Rewrite& job, const Config& config,
                                            const uint8_t* codes, const int (&chunks)[kSteps],
                                            Values (&values)[kSteps]) {
  visit(config.element, [&](auto format) {
    if constexpr (kStandsForElement<decltype(format)>) {
      using Element = typename decltype(format)::Element;
      Chunk<Element, kChunk> loaded[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        loaded[step] = load_codes<Element>(codes, job.from.codes.column_stride, chunks[step],
                                           static_cast<int>(job.from.columns), config.vectors);
      }
#pragma unroll
      for (int i = 0; i < kSteps * kChunk; ++i) {
        values[i / kChunk][i % kChunk] = loaded[i / kChunk][i % kChunk];
      }
    }
  });
}

__device__ __forceinline__ void write_values(const Rewrite& job, Row& row, int chunk, float scale,
                                             float factor, Values& values) {
  const int count = static_cast<int>(job.from.columns) - chunk * kChunk;
#pragma unroll
  for (float& value : values) value = __fmul_rn(value * scale, factor);
  if (job.column_scales.data != nullptr) {
    const auto factors =
        gather<F32, kChunk>(row.column_scale(chunk * kChunk), job.column_scales.row_stride, count);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = __fmul_rn(values[i], factors[i]);
  }
  if (count < kChunk) {  // a NaN scale must not reach the padding
#pragma unroll
    for (int i = 1; i < kChunk; ++i) values[i] = i < count ? values[i] : 0;
  }
  if (job.how == Rewriting::kPlanes) {
    store_planes(row.target() + int64_t{chunk} * 2 * kChunk, job.plane_stride, values);
  } else if (job.to.format == Format::kBf16) {
    store<BF16>(row.target(), chunk, values);
  } else {
    store<F16>(row.target(), chunk, values);
    row.lost |= loses_in_fp16(values, job.tolerance);
  }
}

__global__ void __launch_bounds__(kMaxThreads)
    rewrite_rows(const __grid_constant__ Rewrite job, const __grid_constant__ Config config) {
  Row row(job, config);
  const bool rescales = job.how == Rewriting::kHalves;
  const auto scale_of = [&](int block) {
    return scale_at(config, job.from.scales, row.scales(), block);
  };
  ptx::release_successor();
  ptx::wait_for_predecessor();
  row.load_global_scale();
  if (rescales) {
    float largest = job.largest != nullptr ? row.shared_largest() : 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < config.blocks && job.largest == nullptr; i += blockDim.x) {
      largest = searched(largest, scale_of(i));
    }
    row.choose_power(largest);
  }
#pragma unroll 1
  for (int first = threadIdx.x; first < config.chunks; first += kSteps * blockDim.x) {
    int chunks[kSteps];
    float scales[kSteps];
    Values values[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      chunks[step] = min(first + step * static_cast<int>(blockDim.x), config.chunks - 1);
      scales[step] = scale_of(chunks[step] * kChunk >> config.block_log2);
    }
    load_values(job, config, row.codes(), chunks, values);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (first + step * static_cast<int>(blockDim.x) >= config.chunks) break;
      write_values(job, row, chunks[step], rescales ? row.multiplier(scales[step]) : scales[step],
                   rescales ? 1 : row.factor(), values[step]);
    }
  }
  row.report();
}

template <typename F>
Config config_for(const Rewrite& job) {
  using Element = typename F::Element;
  using Scale = typename F::Scale;
  const Matrix& from = job.from;
  constexpr bool kIsMx = std::is_same_v<Scale, E8M0>;
  Config config{};
  for (int id = 0; id < kFormatCount; ++id) {
    visit(static_cast<Format>(id), [&](auto other) {
      using Other = decltype(other);
      if (kStandsForElement<Other> && std::is_same_v<typename Other::Element, Element>) {
        config.element = Other::kId;
      }
    });
  }
  config.scale = !F::kHasScales      ? ScaleType::kNone
                 : kIsMx             ? ScaleType::kE8m0
                 : Scale::kBits == 8 ? ScaleType::kE4m3
                                     : ScaleType::kFp32;
  config.block_log2 = __builtin_ctz(F::kBlock);
  config.block_rows_log2 = __builtin_ctz(F::kBlockRows);
  config.chunks = ceil_div<int>(from.columns, kChunk);
  config.blocks = F::kHasScales ? ceil_div<int>(from.columns, F::kBlock) : 1;
  constexpr int kBytes = Element::kBits * kChunk / 8;
  config.vectors = has_vector_rows(from, 1, access_bytes(kBytes));
  if constexpr (!F::kDense) {
    const float largest = Element::kMax * (kIsMx && !job.with_row_scales ? 1 : 2);
    for (config.lift = 0x1p15F; largest * config.lift > 65504;) config.lift /= 2;
    // fp16 holds every multiple of 2^-24 that has few bits, and rounds its normal numbers finely.
    config.safe = (job.tolerance > 0 ? 0x1p-14F : 0x1p-24F) / Element::decode(1);
  }
  return config;
}

int threads_for(const Config& config, int steps) {
  return ceil_div(config.chunks, steps * kWarpLanes) * kWarpLanes;
}

// Returns false, having launched nothing, unless the job suits that kernel.
template <typename F>
bool launch_held(const Queue& queue, const Rewrite& job, const Config& config) {
  if constexpr (!F::kDense) {
    using Element = typename F::Element;
    const Grid grid{job.from.batches * job.from.rows, threads_for(config, kHeldSteps), 0, true};
    if (job.how == Rewriting::kHalves && grid.threads <= kHeldThreads &&
        has_vector_rows(job.from, kChunk, Codes<Element, kChunk>::kAlignment)) {
      launch<rescale_held_rows<KernelFormat<F>>>(queue, grid, job, config);
      return true;
    }
  }
  return false;
}

}  // namespace

void rewrite(const Queue& queue, const Rewrite& job) {
  Matrix from = job.from;
  if (job.how == Rewriting::kValues && !info(from.format).dense() &&
      has_vector_rows(from, kChunk, info(from.format).code_bits == 8 ? 8 : 4)) {
    if (!job.with_row_scales) from.global_scale = {};
    dequantize(queue, from, job.to, true);
    return;
  }
  const Config config =
      visit(from.format, [&](auto format) { return config_for<decltype(format)>(job); });
  if (job.largest != nullptr) {
    launch<find_largest>(queue, {kLargestParts, kMaxThreads, 0, true}, job, config);
  }
  if (visit(from.format,
            [&](auto format) { return launch_held<decltype(format)>(queue, job, config); })) {
    return;
  }
  const int threads = std::min(threads_for(config, kSteps), kMaxThreads);
  launch<rewrite_rows>(queue, {from.batches * from.rows, threads, 0, true}, job, config);
}

}  // namespace mxmm::cuda
