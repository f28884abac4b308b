#include "ops/staging.h"

#include <utility>

#include "kernels/blackwell/launch.h"
#include "kernels/linear.h"
#include "kernels/quantize/activations.h"
#include "kernels/quantize/dequantize.h"
#include "ops/context.h"
#include "ops/memory.h"
#include "plan/hopper.h"

namespace mxmm::ops {
namespace {

// So few are gathered in less time than a launch takes.
constexpr int64_t kFewStridedRows = 64;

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
  const int together = ceil_div(slab_k(format.code_bits) / 4, format.block);
  return w.scales.column_stride == format.scale_bits / 8 &&
         rows_start_aligned(w.scales, together) &&
         (format.scale_bits != 8 || w.columns / format.block % together == 0);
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

// The copy engine is given no rows that overlap, as those of an expanded tensor do.
bool rows_overlap(const Matrix& matrix) {
  return matrix.rows > 1 &&
         matrix.codes.row_stride < matrix.columns * info(matrix.format).code_bits / 8;
}

// Rewrites the operands, step by step, into what a plan's kernel reads. It owns the workspaces, so
// it must live until that kernel is launched.
class Stager {
 public:
  Stager(const Site& site, LinearParams& params)
      : queue_(site.queue),
        w_scales_(site.w_scales),
        feed_(site.feed),
        x_(params.x),
        w_(params.w),
        workspaces_(site) {}

  // `own` is the kernel's workspace.
  void stage(const Problem& problem, const Plan& plan, uint8_t* own) {
    if (problem.quantizes_x && info(x_.format).dense()) quantize(problem, plan, own);
    if (reads_in_place(plan.kernel)) return;
    if (!problem.w_aligned) copy_codes(w_, plan.overlap);
    stage_formats(problem, plan);
    if (plan.kernel == Kernel::kHopper) {
      if (!plan.reorders_x && rows_overlap(x_)) copy_codes(x_, plan.overlap);
    } else if (!problem.transposed) {
      // The portable kernels count columns in eights. Where K doesn't, both copies end in zeros.
      x_.columns = w_.columns = ceil_div<int64_t>(problem.k, 8) * 8;
    }
  }

  View workspace(int64_t batches, int64_t rows, int64_t row_bytes, int item_bytes) {
    return workspaces_.take(batches, rows, row_bytes, item_bytes);
  }

 private:
  void stage_formats(const Problem& problem, const Plan& plan) {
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
      if (!problem.quantizes_x && !in_whole_chunks(x_)) copy_codes(x_, plan.overlap);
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

  // Into rows of whole aligned chunks. Batches that are broadcast stay so.
  void copy_codes(Matrix& matrix, bool overlap) {
    const int bits = info(matrix.format).code_bits;
    Matrix distinct = matrix;
    if (matrix.codes.batch_stride == 0) distinct.batches = 1;
    matrix.codes =
        workspace(distinct.batches, matrix.rows,
                  row_bytes(RowLayout::kPlain, matrix.columns * bits / 8), ceil_div(bits, 8));
    if constexpr (kWithCuda) cuda::copy_codes(queue_, distinct, matrix.codes, overlap);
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

  void quantize(const Problem& problem, const Plan& plan, uint8_t* own) {
    x_ = with_contiguous_rows(queue_, x_, workspaces_);
    const RowLayout layout = x_layout_of(problem, plan);
    uint8_t* largest_scales = own != nullptr && folds(problem, plan)
                                  ? own + hopper::partial_sums_bytes(problem, plan)
                                  : nullptr;
    Matrix staged = like_x(Format::kFp8, allocate(row_bytes(layout, x_.columns), 1));
    staged.global_scale = allocate(sizeof(float), sizeof(float));
    if constexpr (kWithCuda) {
      cuda::quantize_rows(queue_, x_, staged, layout, plan.overlap, w_, largest_scales, feed_);
    }
    x_ = staged;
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
  const OptionalTensor& w_scales_;
  const cuda::RowFeed* feed_;
  Matrix& x_;
  Matrix& w_;
  Workspaces workspaces_;
};

}  // namespace

View Workspaces::take(int64_t batches, int64_t rows, int64_t row_bytes, int item_bytes) {
  const Tensor& tensor =
      tensors_.emplace_back(new_tensor(like_, {batches, rows, row_bytes}, ScalarType::Byte));
  return {static_cast<uint8_t*>(tensor.mutable_data_ptr()), batches > 1 ? rows * row_bytes : 0,
          row_bytes, item_bytes};
}

Matrix with_contiguous_rows([[maybe_unused]] const cuda::Queue& queue, const Matrix& x,
                            Workspaces& workspaces) {
  const bool is_column_major = x.codes.row_stride > 0 && x.codes.row_stride < x.codes.column_stride;
  if (!is_column_major || info(x.format).code_bits != 16 || x.rows <= kFewStridedRows) return x;
  Matrix copy = x;
  copy.codes = workspaces.take(x.batches, x.rows, row_bytes(RowLayout::kPlain, 2 * x.columns), 2);
  if constexpr (kWithCuda) cuda::write_planes(queue, x, {}, copy, 1, true);
  return copy;
}

Problem problem_of(const LinearParams& params) {
  const Matrix& w = params.w;
  Problem problem{params.x.format, w.format, w.batches, params.x.rows, params.n(), params.k()};
  problem.w_aligned = in_whole_chunks(w) && !rows_overlap(w);
  problem.scales_aligned = rows_start_aligned(w.scales) || !has_scale_rows(w);
  problem.w_contiguous =
      w.codes.row_stride * 8 == w.columns * info(w.format).code_bits &&
      w.scales.row_stride * info(w.format).block * 8 == w.columns * info(w.format).scale_bits;
  problem.transposed = params.transposed;
  problem.w_row_scales = w.has_row_scales();
  problem.grouped = params.grouped();
  return problem;
}

void run_plan(const Site& site, LinearParams params, const Problem& problem, const Plan& plan) {
  Stager stager(site, params);
  const int64_t own_bytes = hopper::workspace_bytes(problem, plan);
  uint8_t* workspace = own_bytes > 0 ? stager.workspace(1, 1, own_bytes, 1).data : nullptr;
  stager.stage(problem, plan, workspace);
  if constexpr (kWithCuda) {
    cuda::linear(site.queue, params, problem, plan, workspace,
                 site.fusion != nullptr ? *site.fusion : Fusion{});
  }
}

}  // namespace mxmm::ops
