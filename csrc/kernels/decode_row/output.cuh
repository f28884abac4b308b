// The end of the one-row kernel: each row's slabs are added, finished and written.
#pragma once

#include "kernels/decode_row/config.cuh"
#include "kernels/packed_output.cuh"

namespace mxmm::cuda::row {

// A thread's output. Its terms are loaded early, since nothing overlaps the end.
template <typename X>
class RowOutput {
 public:
  __device__ RowOutput(const LinearParams& params, const RowConfig& config, const Work& work)
      : params_(params), config_(config), work_(work) {
    if (!is_live()) return;
    column_ = OutputColumn(params, work.batch, config.fused.order.stored(column()));
    c_ = element_of(params.c, work.batch, work.first_token, column());
  }

  // The whole block calls, once it has stored its sums as [quad][slab][row].
  __device__ void write(uint32_t sums, float factor) const {
    const Matrix& out = params_.out;
    const Fused& fused = config_.fused;
    const bool has_rows = __any_sync(kWholeWarp, is_live());
    uint8_t* to = nullptr;
    if (has_rows)
      to = ptx::keep(
          output_address(out, work_.batch, work_.first_token, column() >> fused.output_shift));
    __syncthreads();
    if (!has_rows) return;
    const float token_scale = params_.x.global(work_.batch, work_.first_token);
    float value = column_.finish(params_, total(sums) * factor, token_scale);
    if (fused.ending == Ending::kActivation) {
      const bool has_ups = fused.activation.gates != Gates::kAll;
      value = activate_in_warp<X>(fused.activation, has_ups, value);
      if (is_live() && (!has_ups || row() % 2 == 0)) store_output(X::kId, to, value);
      return;
    }
    if (!is_live()) return;
    value = with_c(params_, c_, value);
    if (is_packed_output(out.format)) {
      pack_output(out, work_.batch, work_.first_token, column(), value,
                  out.global(work_.batch, work_.first_token));
    } else {
      store_output(out.format, to, value);
    }
  }

 private:
  __device__ static int row() { return static_cast<int>(threadIdx.x ^ kHalf); }
  __device__ int column() const { return work_.first_row + row(); }
  __device__ bool is_live() const { return row() < work_.rows; }

  // Each lane of a quad adds every fourth slab of all four rows, and the lanes then swap.
  __device__ float total(uint32_t sums) const {
    const uint32_t slabs = config_.slabs;
    const uint32_t first =
        sums + ((threadIdx.x ^ kHalf) / kQuadRows * slabs + threadIdx.x % 4) * kChunkBytes;
    const int own_slabs = is_live() ? static_cast<int>(slabs - threadIdx.x % 4) : 0;
    float4 sum{};
#pragma unroll 1
    for (int slab = 0; slab < static_cast<int>(slabs); slab += 16) {
      float4 parts[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::load_shared_if(slab + 4 * i < own_slabs, first + (slab + 4 * i) * kChunkBytes,
                            parts[i]);
      }
#pragma unroll
      for (const float4& part : parts) {
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
    }
    const auto join = [](int lane_bit, float low, float high) {
      const bool is_high = (threadIdx.x & lane_bit) != 0;
      return (is_high ? high : low) + __shfl_xor_sync(kWholeWarp, is_high ? low : high, lane_bit);
    };
    const float even = join(2, sum.x, sum.z);
    return join(1, even, join(2, sum.y, sum.w));
  }

  const LinearParams& params_;
  const RowConfig& config_;
  const Work& work_;
  OutputColumn column_;
  DenseValue c_;
};

}  // namespace mxmm::cuda::row
