#include "ops/gpu_linear.h"

#include <torch/csrc/stable/ops.h>

#include <utility>

#include "kernels/blackwell/launch.h"
#include "kernels/linear.h"
#include "kernels/quantize/activations.h"
#include "kernels/quantize/dequantize.h"
#include "kernels/quantize/quantize.h"
#include "ops/context.h"
#include "ops/native.h"
#include "plan/hopper.h"
#include "plan/remembered.h"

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

// Whether a lane can read the scales of its codes in one load.
bool has_scale_rows(const Matrix& w) {
  const FormatInfo& format = info(w.format);
  return w.scales.column_stride == format.scale_bits / 8 &&
         rows_start_aligned(w.scales, ceil_div(slab_k(format.code_bits) / 4, format.block));
}

// These copy fp32 scales one at a time.
bool takes_any_scales(const Problem& problem, const Plan& plan) {
  return info(problem.w_format).scale_bits == 32 &&
         (plan.kernel == Kernel::kHopper || plan.kernel == Kernel::kFp8Tile);
}

// Rewrites the operands, step by step, into what a plan's kernel reads. It owns the workspaces, so
// it must live until that kernel is launched.
class Stager {
 public:
  Stager(const cuda::Queue& queue, const Tensor& codes, LinearParams& params)
      : queue_(queue), codes_(codes), x_(params.x), w_(params.w) {}

  void stage(const Problem& problem, const Plan& plan) {
    if (problem.quantizes_x) quantize(x_layout_of(problem, plan), plan.overlap);
    if (plan.kernel == Kernel::kGeneral) return;
    if (!has_scale_rows(w_) && !takes_any_scales(problem, plan))
      copy_scales(w_, w_.format, plan.overlap);
    const Format format = x_format_of(problem, plan);
    if (is_blackwell(plan.kernel)) {
      if (plan.kernel == Kernel::kBlackwellTile) align_scales(w_, plan.overlap);
      align_scales(x_, plan.overlap);
      if (format != x_.format) widen_codes(format, plan.overlap);
    }
    if (!info(format).dense()) {
      if (format != x_.format) copy_scales(x_, format, plan.overlap);
      if (!problem.quantizes_x && !in_whole_chunks(x_)) copy_codes();
      return;
    }
    if (!info(x_.format).dense()) expand(format, plan.overlap);
    const View column_scales =
        scales_x(problem, plan) ? std::exchange(w_.global_scale, {}) : View{};
    if (x_.format != format || column_scales.data != nullptr || !in_whole_chunks(x_)) {
      write_planes(format, x_planes(problem, plan), column_scales, plan.overlap);
    }
  }

  View workspace(int64_t batches, int64_t rows, int64_t row_bytes, int item_bytes) {
    const Tensor& tensor =
        workspaces_.emplace_back(new_tensor(codes_, {batches, rows, row_bytes}, ScalarType::Byte));
    return {static_cast<uint8_t*>(tensor.mutable_data_ptr()), batches > 1 ? rows * row_bytes : 0,
            row_bytes, item_bytes};
  }

 private:
  // Room for `planes` rows of `row_bytes` for each row of x.
  View allocate(int64_t row_bytes, int item_bytes, int planes = 1) {
    return workspace(x_.batches, planes * x_.rows, row_bytes, item_bytes);
  }

  // Into aligned rows, as `format` has them.
  void copy_scales(Matrix& matrix, Format format, bool overlap) {
    const FormatInfo& to = info(format);
    const int item_bytes = to.scale_bits / 8;
    const int64_t bytes = ceil_div<int64_t>(matrix.columns, to.block) * item_bytes;
    Matrix copy = matrix;
    copy.format = format;
    copy.scales = workspace(matrix.batches, ceil_div<int64_t>(matrix.rows, to.block_rows),
                            row_bytes(RowLayout::kPlain, bytes), item_bytes);
    if constexpr (kWithCuda) cuda::copy_scales(queue_, matrix, copy, overlap);
    matrix = copy;
  }

  void align_scales(Matrix& matrix, bool overlap) {
    const View& scales = matrix.scales;
    if (scales.data == nullptr || (scales.column_stride == 1 && rows_start_aligned(scales))) return;
    copy_scales(matrix, matrix.format, overlap);
  }

  // From FP4 or FP6 to FP8, under the same scales.
  void widen_codes(Format format, [[maybe_unused]] bool overlap) {
    const View codes = allocate(x_.columns, 1);
    if constexpr (blackwell::kBuilt) blackwell::widen_codes(queue_, x_, codes, overlap);
    x_.format = format;
    x_.codes = codes;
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

  // For packed codes. Their scales stay where they are.
  void copy_codes() {
    Tensor& copy = workspaces_.emplace_back(new_tensor(codes_, codes_.sizes()));
    torch::stable::copy_(copy, codes_);
    const int64_t bytes = x_.columns * info(x_.format).code_bits / 8;
    x_.codes = {static_cast<uint8_t*>(copy.mutable_data_ptr()), x_.rows * bytes, bytes, 1};
  }

  void expand(Format format, bool overlap) {
    const Matrix staged = like_x(format, allocate(2 * x_.columns, 2));
    x_.global_scale = {};  // it is left to the epilogue
    if constexpr (kWithCuda) cuda::dequantize(queue_, x_, staged, overlap);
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
  return {fp8_activations ? Format::kFp8 : params.x.format,
          w.format,
          w.batches,
          params.x.rows,
          params.n(),
          params.k(),
          in_whole_chunks(w),
          rows_start_aligned(w.scales) || !has_scale_rows(w),
          params.transposed,
          w.has_row_scales(),
          fp8_activations,
          params.grouped()};
}

void run_on_gpu(LinearParams& params, const Tensor& x_codes, bool fp8_activations,
                const std::optional<Integers>& forced, Invariance invariance) {
  const CudaScope scope(x_codes);
  Problem problem = problem_of(params, fp8_activations);
  problem.invariant = invariance != Invariance::kNone;
  problem.invariant_in_n = invariance == Invariance::kRowsAndColumns;
  const Device device = device_for(scope.queue(), problem);
  const Plan plan = forced ? plan_from_integers(*forced) : choose_or_recall(problem, device);
  if (const char* reason = forced ? obstacle(problem, device, plan) : nullptr) {
    STD_TORCH_CHECK(false, "plan cannot run this problem: ", reason);
  }
  Stager stager(scope.queue(), x_codes, params);
  stager.stage(problem, plan);
  const int64_t own_bytes = hopper::workspace_bytes(problem, plan);
  void* workspace = own_bytes > 0 ? stager.workspace(1, 1, own_bytes, 1).data : nullptr;
  const Matrix out = params.out;
  const bool quantizes_after = is_packed_output(out.format) && !packs_outputs(plan);
  if (quantizes_after) {
    const View values = stager.workspace(out.batches, out.rows, 4 * out.columns, 4);
    params.out = {Format::kFp32, out.batches, out.rows, out.columns, values, {}, {}};
  }
  if constexpr (kWithCuda) {
    cuda::linear(scope.queue(), params, problem, plan, workspace);
    if (quantizes_after) cuda::quantize(scope.queue(), params.out, out, output_recipe(out.format));
  }
}

}  // namespace mxmm::ops
