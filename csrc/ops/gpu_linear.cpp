#include "ops/gpu_linear.h"

#include <utility>

#include "kernels/blackwell/launch.h"
#include "kernels/linear.h"
#include "kernels/quantize/activations.h"
#include "kernels/quantize/dequantize.h"
#include "kernels/quantize/quantize.h"
#include "ops/context.h"
#include "ops/memory.h"
#include "ops/native.h"
#include "ops/quantize.h"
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

bool has_aligned_scales(const Matrix& matrix) {
  const View& scales = matrix.scales;
  return scales.data == nullptr || (scales.column_stride == 1 && rows_start_aligned(scales));
}

// These copy fp32 scales one at a time.
bool takes_any_scales(const Problem& problem, const Plan& plan) {
  return info(problem.w_format).scale_bits == 32 &&
         (plan.kernel == Kernel::kHopper || plan.kernel == Kernel::kFp8Tile);
}

// The aligned pieces in which a kernel copies rows of byte scales. It is told where a row ends and
// takes nothing more, but the access to a last piece still spans all of it.
int scale_piece_bytes(const Problem& problem, const Plan& plan) {
  if (plan.kernel == Kernel::kHopper) {
    return problem.scales_aligned ? hopper::shape_of(problem, plan).scale_bytes() : 4;
  }
  return plan.kernel == Kernel::kTransposed || plan.tokens == tile::kLargeTokens ? 1 : kChunkBytes;
}

// How far the last such piece reaches past the operand's last scale.
int64_t overhang(const Matrix& matrix, int piece_bytes) {
  const FormatInfo& format = info(matrix.format);
  if (format.scale_bits != 8) return 0;
  const uint8_t* last_row = matrix.scales.row(matrix.batches - 1, matrix.rows - 1);
  return -reinterpret_cast<intptr_t>(last_row + matrix.columns / format.block) & (piece_bytes - 1);
}

// Rewrites the operands, step by step, into what a plan's kernel reads. It owns the workspaces, so
// it must live until that kernel is launched.
class Stager {
 public:
  Stager(const cuda::Queue& queue, const Tensor& codes, const OptionalTensor& w_scales,
         LinearParams& params)
      : queue_(queue), codes_(codes), w_scales_(w_scales), x_(params.x), w_(params.w) {}

  void stage(const Problem& problem, const Plan& plan) {
    stage_formats(problem, plan);
    if (plan.kernel != Kernel::kHopper) return;
    separate_rows(w_, plan.overlap);
    if (!plan.reorders_x) separate_rows(x_, plan.overlap);
  }

  View workspace(int64_t batches, int64_t rows, int64_t row_bytes, int item_bytes) {
    const Tensor& tensor =
        workspaces_.emplace_back(new_tensor(codes_, {batches, rows, row_bytes}, ScalarType::Byte));
    return {static_cast<uint8_t*>(tensor.mutable_data_ptr()), batches > 1 ? rows * row_bytes : 0,
            row_bytes, item_bytes};
  }

 private:
  void stage_formats(const Problem& problem, const Plan& plan) {
    if (problem.quantizes_x) quantize(x_layout_of(problem, plan), plan.overlap);
    if (plan.kernel == Kernel::kGeneral) return;
    if (has_scale_rows(w_) ? overruns_storage(problem, plan) : !takes_any_scales(problem, plan)) {
      copy_scales(w_, w_.format, plan.overlap);
    }
    const Format format = x_format_of(problem, plan);
    if (is_blackwell(plan.kernel)) {
      if (plan.kernel == Kernel::kBlackwellTile && !has_aligned_scales(w_)) {
        copy_scales(w_, w_.format, plan.overlap);
      }
      if (!has_aligned_scales(x_) || overhang(x_, kChunkBytes) > 0) {
        copy_scales(x_, x_.format, plan.overlap);
      }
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

  // Room for `planes` rows of `row_bytes` for each row of x.
  View allocate(int64_t row_bytes, int item_bytes, int planes = 1) {
    return workspace(x_.batches, planes * x_.rows, row_bytes, item_bytes);
  }

  // Into aligned rows, as `format` has them. What is broadcast stays so.
  void copy_scales(Matrix& matrix, Format format, bool overlap) {
    const FormatInfo& to = info(format);
    const int item_bytes = to.scale_bits / 8;
    const int64_t bytes = ceil_div<int64_t>(matrix.columns, to.block) * item_bytes;
    Matrix copy = matrix;
    copy.format = format;
    if (matrix.scales.batch_stride == 0) copy.batches = 1;
    if (matrix.scales.row_stride == 0) copy.rows = 1;
    copy.scales = workspace(copy.batches, ceil_div<int64_t>(copy.rows, to.block_rows),
                            row_bytes(RowLayout::kPlain, bytes), item_bytes);
    if constexpr (kWithCuda) cuda::copy_scales(queue_, matrix, copy, overlap);
    if (copy.rows == 1) copy.scales.row_stride = 0;
    matrix.format = format;
    matrix.scales = copy.scales;
  }

  // That takes a number of scales that is no multiple of 16. Finding the end in the kernels instead
  // would cost every other weight instructions and registers in the main loop.
  bool overruns_storage(const Problem& problem, const Plan& plan) const {
    const int64_t bytes = overhang(w_, scale_piece_bytes(problem, plan));
    return bytes > 0 && w_scales_ && bytes > spare_elements(*w_scales_);
  }

  // The copy engine is given no rows that overlap, as those of an expanded tensor do.
  void separate_rows(Matrix& matrix, bool overlap) {
    const int64_t bytes = matrix.columns * info(matrix.format).code_bits / 8;
    if (matrix.rows == 1 || matrix.codes.row_stride >= bytes) return;
    Matrix distinct = matrix;
    if (matrix.codes.batch_stride == 0) distinct.batches = 1;
    const View copy = workspace(distinct.batches, matrix.rows, bytes,
                                static_cast<int>(matrix.codes.column_stride));
    if constexpr (kWithCuda) cuda::copy_codes(queue_, distinct, copy, overlap);
    matrix.codes = copy;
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
    const Tensor& copy = workspaces_.emplace_back(contiguous_copy(codes_));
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
  const OptionalTensor& w_scales_;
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

void run_on_gpu(LinearParams& params, const Tensor& x_codes, const OptionalTensor& w_scales,
                bool fp8_activations, const std::optional<Integers>& forced,
                Invariance invariance) {
  const CudaScope scope(x_codes);
  Problem problem = problem_of(params, fp8_activations);
  problem.invariant = invariance != Invariance::kNone;
  problem.invariant_in_n = invariance == Invariance::kRowsAndColumns;
  const Device device = device_for(scope.queue(), problem);
  const Plan plan = forced ? plan_from_integers(*forced) : choose_or_recall(problem, device);
  if (const char* reason = forced ? obstacle(problem, device, plan) : nullptr) {
    STD_TORCH_CHECK(false, "plan cannot run this problem: ", reason);
  }
  Stager stager(scope.queue(), x_codes, w_scales, params);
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
    if (quantizes_after) cuda::quantize(scope.queue(), params.out, out, default_recipe(out.format));
  }
}

}  // namespace mxmm::ops
