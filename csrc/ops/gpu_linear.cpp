#include "ops/gpu_linear.h"

#include <torch/csrc/stable/ops.h>

#include <utility>

#include "kernels/linear.h"
#include "kernels/quantize/activations.h"
#include "kernels/quantize/dequantize.h"
#include "ops/context.h"
#include "plan/choose.h"
#include "plan/hopper.h"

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

// Rewrites params.x, step by step, into what a plan's kernel reads. It owns the workspaces, so it
// must live until that kernel is launched.
class Stager {
 public:
  Stager(const cuda::Queue& queue, const Tensor& codes, LinearParams& params)
      : queue_(queue), codes_(codes), x_(params.x), w_(params.w) {}

  void stage(const Problem& problem, const Plan& plan) {
    if (problem.quantizes_x) quantize(x_layout_of(problem, plan), plan.overlap);
    if (plan.kernel == Kernel::kGeneral) return;
    const Format format = x_format_of(problem, plan);
    if (!info(format).dense()) {
      if (!problem.quantizes_x && !in_whole_chunks(x_)) copy_codes();
      return;
    }
    if (!info(x_.format).dense()) expand(format);
    const View column_scales =
        scales_x(problem, plan) ? std::exchange(w_.global_scale, {}) : View{};
    if (x_.format != format || column_scales.data != nullptr || !in_whole_chunks(x_)) {
      write_planes(format, x_planes(problem, plan), column_scales, plan.overlap);
    }
  }

 private:
  // Room for `planes` rows of `row_bytes` for each row of x.
  View allocate(int64_t row_bytes, int item_bytes, int planes = 1) {
    const int64_t rows = planes * x_.rows;
    const Tensor& workspace = workspaces_.emplace_back(
        torch::stable::new_empty(codes_, {x_.batches, rows, row_bytes}, ScalarType::Byte));
    return {static_cast<uint8_t*>(workspace.mutable_data_ptr()), rows * row_bytes, row_bytes,
            item_bytes};
  }

  // A matrix of x's shape, and with its global scale.
  Matrix like_x(Format format, const View& codes) const {
    return {format, x_.batches, x_.rows, x_.columns, codes, {}, x_.global_scale};
  }

  void quantize(RowLayout layout, bool overlap) {
    Matrix staged = like_x(Format::kFp8, allocate(row_bytes(layout, x_.columns), 1));
    staged.global_scale = allocate(sizeof(float), sizeof(float));
    if constexpr (kWithCuda) cuda::quantize_rows(queue_, x_, staged, layout, overlap);
    x_ = staged;
  }

  // For FP8 codes. Their scales stay where they are.
  void copy_codes() {
    Tensor& copy = workspaces_.emplace_back(torch::stable::new_empty(codes_, codes_.sizes()));
    torch::stable::copy_(copy, codes_);
    x_.codes = fresh_matrix(copy, x_.format, x_.batches, x_.rows, x_.columns).codes;
  }

  void expand(Format format) {
    const Matrix staged = like_x(format, allocate(2 * x_.columns, 2));
    x_.global_scale = {};  // it is left to the epilogue
    if constexpr (kWithCuda) cuda::dequantize(queue_, x_, staged);
    x_ = staged;
  }

  void write_planes(Format format, int planes, const View& column_scales, bool overlap) {
    const auto chunks = ceil_div<int64_t>(2 * x_.columns, kChunkBytes);
    const Matrix staged = like_x(format, allocate(chunks * kChunkBytes, 2, planes));
    if constexpr (kWithCuda) cuda::write_planes(queue_, x_, column_scales, staged, planes, overlap);
    x_ = staged;
  }

  const cuda::Queue& queue_;
  const Tensor& codes_;
  Matrix& x_;
  Matrix& w_;
  std::vector<Tensor> workspaces_;
};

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
          w.has_row_scales(),
          fp8_activations};
}

void run_on_gpu(LinearParams& params, const Tensor& x_codes, bool fp8_activations,
                const std::optional<Integers>& forced) {
  const CudaScope scope(x_codes);
  const Device& device = *scope.queue().device;
  const Problem problem = problem_of(params, fp8_activations);
  const Plan plan = forced ? plan_from_integers(*forced) : choose(problem, device);
  if (const char* reason = forced ? obstacle(problem, device, plan) : nullptr) {
    STD_TORCH_CHECK(false, "plan cannot run this problem: ", reason);
  }
  Stager stager(scope.queue(), x_codes, params);
  stager.stage(problem, plan);
  OptionalTensor partial_sums;
  if (const int64_t bytes = hopper::partial_sums_bytes(problem, plan); bytes > 0) {
    partial_sums = torch::stable::new_empty(x_codes, {bytes}, ScalarType::Byte);
  }
  if constexpr (kWithCuda) {
    cuda::linear(scope.queue(), params, problem, plan,
                 partial_sums ? partial_sums->mutable_data_ptr() : nullptr);
  }
}

}  // namespace mxmm::ops
