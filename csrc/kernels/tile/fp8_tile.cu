// The tile kernel with two FP8 operands, for cards that have FP8 tensor cores. Block scales are a
// run-time matter: an operand without them gets ones.
#include "kernels/linear.h"
#include "kernels/tile/tile.cuh"
#include "kernels/warp/fp8_mma.cuh"

namespace mxmm::cuda {
namespace {

// Fills Fp8Mma's stages. Each thread copies one scale a stage, so scales may have any strides.
template <typename Layout, typename Warps>
class Fp8Loader {
  static_assert(Warps::kRows + Warps::kTokens <= Warps::kThreads);

 public:
  __device__ explicit Fp8Loader(const Stage& layout)
      : x_(0), w_(layout.codes_offset), scale_to_(layout.scales_offset + threadIdx.x * 4) {}

  __device__ void aim(const LinearParams& params, const Stage& /*layout*/, const Work& work,
                      int first_k) {
    const int k = static_cast<int>(params.k());
    x_.aim(params.x.codes, work.batch, work.first_token, work.tokens, first_k, k);
    w_.aim(params.w.codes, work.batch, work.first_row, work.rows, first_k, k);

    const bool of_w = threadIdx.x < Warps::kRows;
    const Matrix& matrix = of_w ? params.w : params.x;
    const int index = threadIdx.x - (of_w ? 0 : Warps::kRows);
    const int row = (of_w ? work.first_row : work.first_token) + index;
    k_left_ = index < (of_w ? work.rows : work.tokens) ? k - first_k : 0;
    if (matrix.scales.data == nullptr) return;
    scale_step_ = matrix.scales.column_stride;
    scale_ = ScaleRows<Fp8Group>::start(matrix, work.batch, row) +
             first_k / fp8_tile::kStageK * scale_step_;
  }

  __device__ void fetch(uint32_t stage) {
    w_.fetch(stage);
    x_.fetch(stage);
    if (k_left_ > 0 && scale_ != nullptr) ptx::copy_small<4>(stage + scale_to_, scale_, 4);
    if (k_left_ > 0 && scale_ == nullptr) ptx::store_shared(stage + scale_to_, 1.0F);
    ptx::commit_copies();
    scale_ += scale_step_;
    k_left_ -= fp8_tile::kStageK;
  }

 private:
  RowLoader<Layout, Warps::kTokens, Warps::kThreads> x_;
  RowLoader<Layout, Warps::kRows, Warps::kThreads> w_;
  const uint8_t* scale_ = nullptr;
  int64_t scale_step_ = 0;
  uint32_t scale_to_;
  int k_left_ = 0;  // for which this thread has a scale to copy
};

#if __CUDA_ARCH__ >= 890
constexpr bool kIsPlanned = true;
#else
constexpr bool kIsPlanned = false;  // see Device::has_fp8_mma
#endif

template <typename XCode, typename WCode, typename Warps>
__global__ void __launch_bounds__(Warps::kThreads, 1)
    fp8_tile_kernel(const __grid_constant__ LinearParams params, const TileScheduler scheduler,
                    const Stage layout, const int stages) {
  if constexpr (kIsPlanned) {
    using Mma = Fp8Mma<XCode, WCode, Warps::kWarpTokens, Warps::kWarpRows>;
    compute_tile<Warps, Mma, Fp8Loader<typename Mma::XLayout, Warps>, fp8_tile::kStageK>(
        params, scheduler, layout, stages);
  } else {
    __trap();
  }
}

template <typename XCode, typename WCode, int Tokens>
void launch_instance(const Queue& queue, const LinearParams& params, const Problem& problem,
                     const Plan& plan) {
  using Warps = WarpGrid<Tokens, tile::kRows, Tokens / 2, fp8_tile::kWarpRows>;
  launch_tiles<fp8_tile_kernel<XCode, WCode, Warps>, Warps>(queue, params, problem, plan,
                                                            stage_of(problem, plan), plan.stages);
}

template <typename Visitor>
void visit_code(Format format, const Visitor& visitor) {
  if (format == Format::kFp8E5m2) {
    visitor(E5M2{});
  } else {
    visitor(E4M3{});
  }
}

}  // namespace

void launch_fp8_tile(const Queue& queue, const LinearParams& params, const Problem& problem,
                     const Plan& plan) {
  visit_code(params.x.format, [&](auto x) {
    visit_code(params.w.format, [&](auto w) {
      if (plan.tokens == 64) {
        launch_instance<decltype(x), decltype(w), 64>(queue, params, problem, plan);
      } else {
        launch_instance<decltype(x), decltype(w), 128>(queue, params, problem, plan);
      }
    });
  });
}

}  // namespace mxmm::cuda
