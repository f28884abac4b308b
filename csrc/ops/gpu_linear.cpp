#include "ops/gpu_linear.h"

#include <torch/csrc/stable/ops.h>

#include <utility>

#include "kernels/linear.h"
#include "kernels/quantize/dequantize.h"
#include "ops/context.h"
#include "plan/choose.h"

namespace mxmm::ops {
namespace {

bool rows_start_aligned(const View& view, int bytes = kChunkBytes) {
  return (reinterpret_cast<intptr_t>(view.data) | view.batch_stride | view.row_stride) % bytes == 0;
}

// Whether cp.async can read the codes as they lie.
bool in_whole_chunks(const Matrix& matrix) {
  const int bits = info(matrix.format).code_bits;
  return rows_start_aligned(matrix.codes) && matrix.codes.column_stride == ceil_div(bits, 8) &&
         matrix.columns * bits % (8 * int64_t{kChunkBytes}) == 0;
}

// Gives the mma kernels an x that they can read: in `format`, in aligned rows. Returns the
// workspace, if one was needed.
OptionalTensor stage_x(const cuda::Queue& queue, const Tensor& codes, Format format, Matrix& x) {
  if (format == x.format && in_whole_chunks(x)) return {};
  Integers shape = codes.sizes().vec();
  shape.back() = x.columns;
  Tensor workspace = torch::stable::new_empty(
      codes, shape, format == x.format ? codes.scalar_type() : dense_dtype(format));
  Matrix staged = fresh_matrix(workspace, format, x.batches, x.rows, x.columns);
  const View global_scale = std::exchange(x.global_scale, {});
  if (format == x.format) {
    torch::stable::copy_(workspace, codes);
  } else if constexpr (kWithCuda) {
    cuda::dequantize(queue, x, staged);
  }
  x = staged;
  x.global_scale = global_scale;
  return workspace;
}

}  // namespace

Problem problem_of(const LinearParams& params, bool fp8_activations) {
  const Matrix& w = params.w;
  const FormatInfo& format = info(w.format);
  // A lane reads the scales of its 16 bytes of codes in one load.
  const int scales_per_lane = ceil_div(kChunkBytes * 8 / format.code_bits, format.block);
  const bool scales_readable = w.scales.column_stride == format.scale_bits / 8 &&
                               rows_start_aligned(w.scales, scales_per_lane);
  return {fp8_activations ? Format::kFp8 : params.x.format,
          w.format,
          w.batches,
          params.x.rows,
          params.n(),
          params.k(),
          in_whole_chunks(w) && scales_readable,
          rows_start_aligned(w.scales),
          params.transposed,
          w.global_scale.row_stride != 0,
          fp8_activations};
}

void run_on_gpu(LinearParams& params, const Tensor& x_codes, bool fp8_activations,
                const std::optional<Integers>& forced) {
  STD_TORCH_CHECK(!fp8_activations, "the GPU cannot quantise activations yet");
  const CudaScope scope(x_codes);
  const Device& device = *scope.queue().device;
  const Problem problem = problem_of(params, fp8_activations);
  const Plan plan = forced ? plan_from_integers(*forced) : choose(problem, device);
  if (const char* reason = forced ? obstacle(problem, device, plan) : nullptr) {
    STD_TORCH_CHECK(false, "plan cannot run this problem: ", reason);
  }
  OptionalTensor workspace;
  if (plan.kernel != Kernel::kGeneral) {
    workspace = stage_x(scope.queue(), x_codes, x_format_of(problem, plan), params.x);
  }
  if constexpr (kWithCuda) cuda::linear(scope.queue(), params, problem, plan);
}

}  // namespace mxmm::ops
