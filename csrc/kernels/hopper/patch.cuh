// The Hopper kernel's store for all that the copy engine can't do: fp32 and packed outputs, ragged
// rows, c and gates. A warpgroup turns its outputs in shared memory, a patch at a time, so that a
// token's lie side by side. All that follows is a loop, and costs each kernel instance little code.
#pragma once

#include <cstdint>

#include "kernels/hopper/pipeline.cuh"
#include "kernels/packed_output.cuh"
#include "ptx/shared.cuh"

namespace mxmm::hopper {

// fp32 outputs as [token][column], in the product's terms also where the kernel's are swapped.
template <int Tokens>
struct Patch {
  static constexpr int kThreads = ptx::kWarpgroupThreads;
  static constexpr int kEach = Tokens * kGroupRows / kThreads;

  uint32_t values;
  uint32_t thread;  // within the warpgroup
  int batch, first_token, first_column;
  int tokens, columns;  // those that exist, or more than fit

  // The swizzle keeps a fragment's stores and a run's loads in different banks. It is linear: the
  // offset of a ^ b is that of a ^ that of b.
  __device__ static constexpr uint32_t offset(uint32_t index) {
    return 4 * (index ^ index / 32 % 8 * 4 ^ index / 256 % 2 * 8);
  }

  // Where rows allow it, a thread takes 8 columns of every 16th token; see Arguments::has_vectors.
  static constexpr int kVector = 8;
  static constexpr int kVectors = kEach / kVector;
  struct Addends {
    uint4 of[kVectors];
  };

  // These are on their way while the patch is filled.
  __device__ Addends load_addends(const Matrix& c, bool has_vectors) const {
    Addends addends{};
    if (!has_vectors || c.codes.data == nullptr) return addends;
    const uint8_t* from = own_vector(c, 2);
#pragma unroll
    for (int i = 0; i < kVectors; ++i, from += kTokenStep * c.codes.row_stride) {
      if (has_vector(i)) addends.of[i] = __ldcg(reinterpret_cast<const uint4*>(from));
    }
    return addends;
  }

  __device__ void write_vectors(const LinearParams& params, int warpgroup, Addends addends) const {
    const Matrix& out = params.out;
    uint8_t* to = own_vector(out, static_cast<int>(out.codes.column_stride));
    ptx::meet_threads(warpgroup);
#pragma unroll 1
    for (int i = 0; i < kVectors && has_vector(i); ++i, to += kTokenStep * out.codes.row_stride) {
      auto [a, b] = load_vector(i);
      if (params.c.codes.data != nullptr) {
        add(params, addends.of[0].x, addends.of[0].y, a);
        add(params, addends.of[0].z, addends.of[0].w, b);
      }
      // Registers can't be indexed.
#pragma unroll
      for (int j = 1; j < kVectors; ++j) addends.of[j - 1] = addends.of[j];
      const auto pair = [&](float low, float high) {
        return cuda::narrow_pair(out.format, low, high);
      };
      if (out.format == Format::kFp32) {
        reinterpret_cast<float4*>(to)[0] = a, reinterpret_cast<float4*>(to)[1] = b;
      } else {
        *reinterpret_cast<uint4*>(to) = {pair(a.x, a.y), pair(a.z, a.w), pair(b.x, b.y),
                                         pair(b.z, b.w)};
      }
    }
  }

  // Gates and ups are first rounded, as they would be on their way through memory.
  template <typename Element>
  __device__ void write_gated(const Matrix& out, const Activation& activation,
                              int warpgroup) const {
    static_assert(kVector == kGatedRows);
    using Gated = cuda::Chunk<Element, kVector / 2>;
    uint8_t* to = own_vector(out, sizeof(Gated) / kVector);
    ptx::meet_threads(warpgroup);
#pragma unroll 1
    for (int i = 0; i < kVectors && has_vector(i); ++i, to += kTokenStep * out.codes.row_stride) {
      const auto [a, b] = load_vector(i);
      const auto in = cuda::Chunk<Element, kVector>::of({a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w});
      float gated[kVector / 2];
#pragma unroll
      for (int j = 0; j < kVector / 2; ++j)
        gated[j] = activation.of<Function::kSilu>(in[2 * j], in[2 * j + 1]);
      *reinterpret_cast<Gated*>(to) = Gated::of(gated);
    }
  }

  // Ends any other patch that the warpgroup has just filled.
  __device__ void write(const LinearParams& params, int warpgroup) const {
    const bool packs = is_packed_output(params.out.format);
    if (!packs || params.c.codes.data != nullptr) write_columns(params, warpgroup, packs);
    if (packs) write_runs(params.out, warpgroup);
  }

 private:
  static constexpr int kLanes = kGroupRows / kVector;  // that share a token
  static constexpr int kTokenStep = kThreads / kLanes;

  __device__ bool has_vector(int i) const {
    return static_cast<int>(thread % kLanes) * kVector < columns &&
           static_cast<int>(thread / kLanes) + i * kTokenStep < tokens;
  }

  struct Halves {
    float4 first, second;
  };

  __device__ Halves load_vector(int i) const {
    const uint32_t at = offset(thread * kVector) + i * kThreads * kVector * 4;
    return {ptx::load_shared<float4>(values + at),
            ptx::load_shared<float4>(values + (at ^ offset(4)))};
  }

  __device__ uint8_t* own_vector(const Matrix& matrix, int bytes) const {
    return matrix.codes.row(batch, first_token + thread / kLanes) +
           int64_t{bytes} * (first_column + thread % kLanes * kVector);
  }

  __device__ static void add(const LinearParams& params, uint32_t low, uint32_t high, float4& to) {
    const auto term = [&](uint32_t word, int half, float value) {
      const float c = params.c.format == Format::kBf16 ? cuda::unpack<BF16>(word, half)
                                                       : cuda::unpack<F16>(word, half);
      return __fmaf_rn(params.beta, c, value);
    };
    to = {term(low, 0, to.x), term(low, 1, to.y), term(high, 0, to.z), term(high, 1, to.w)};
  }

  // A thread keeps to one column. Outputs that are yet to be packed go back into the patch.
  __device__ void write_columns(const LinearParams& params, int warpgroup, bool packs) const {
    constexpr int kStep = kThreads / kGroupRows;
    constexpr int kInFlight = 8;
    const int token = thread / kGroupRows;
    const int column = first_column + thread % kGroupRows;
    const int left = static_cast<int>(thread % kGroupRows) < columns ? tokens - token : 0;
    const Matrix& c = params.c;
    const uint8_t* from = c.codes.row(batch, first_token + token) + column * c.codes.column_stride;
    uint8_t* to = cuda::output_address(params.out, batch, first_token + token, column);
    ptx::meet_threads(warpgroup);
#pragma unroll 1
    for (int first = 0; first < kEach && first * kStep < left; first += kInFlight) {
      cuda::DenseValue addends[kInFlight];
      if (c.codes.data != nullptr) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i, from += kStep * c.codes.row_stride) {
          if ((first + i) * kStep < left) addends[i] = cuda::DenseValue(c.format, from);
        }
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, to += kStep * params.out.codes.row_stride) {
        const uint32_t at = values + (offset(thread) ^ offset(i % 4 * kThreads)) +
                            (first + i / 4 * 4) * kThreads * 4;
        const float value = cuda::with_c(params, addends[i], ptx::load_shared<float>(at));
        if (packs) {
          ptx::store_shared(at, value);
        } else if ((first + i) * kStep < left) {
          cuda::store_output(params.out.format, to, value);
        }
      }
    }
  }

  __device__ void write_runs(const Matrix& out, int warpgroup) const {
    const int token = thread * kEach / kGroupRows;
    const int column = thread * kEach % kGroupRows;
    const bool is_live = token < tokens && column < columns;
    const float global = is_live ? out.global(batch, first_token + token) : 1;
    ptx::meet_threads(warpgroup);
    const uint32_t run = offset(thread * kEach);
    cuda::pack_outputs<kEach>(out, batch, first_token + token, first_column + column, is_live,
                              global, [&](int i) { return values + (run ^ offset(i)); });
  }
};

}  // namespace mxmm::hopper
