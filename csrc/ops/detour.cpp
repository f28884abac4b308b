// Takes a detour. The loops run over batches, then outputs, then tokens, so that each part of the
// weight is rewritten once.
#include "ops/detour.h"

#include <utility>

#include "kernels/detours/detours.h"
#include "kernels/quantize/activations.h"
#include "ops/context.h"
#include "ops/slices.h"
#include "ops/torch_matmul.h"
#include "plan/remembered.h"

namespace mxmm::ops {
namespace {

using cuda::Rewrite;
using cuda::Rewriting;

// What a sum across the blocks may lose of a term whose scales are fp32.
constexpr float kRoundedScales = 0x1p-8F;

int64_t padded(int64_t columns) { return ceil_div<int64_t>(columns, 8) * 8; }

Matrix new_matrix(Workspaces& workspaces, Format format, int64_t batches, int64_t rows,
                  int64_t columns) {
  const int bytes = info(format).code_bits / 8;
  const View codes =
      workspaces.take(batches, rows, row_bytes(RowLayout::kPlain, padded(columns) * bytes), bytes);
  return {format, batches, rows, columns, codes, {}, {}};
}

// Whether w's global scales belong to terms of the sum.
bool has_scales_along_sum(const LinearParams& params) {
  return params.transposed && params.w.has_row_scales();
}

// A slice's product, as the caller asked for it and as it has been rewritten so far.
struct Slice {
  LinearParams given;
  LinearParams params;
  bool has_padded_w = false;  // which then counts as aligned
  int64_t w_plane_step = 0;   // in outputs; see split_w
  cuda::Flags inexact = {};
};

// NOLINTBEGIN(misc-no-recursion): at most planes or a swap, then an expansion, then torch.
class Traveller {
 public:
  Traveller(const Site& site, const Problem& problem, const Detour& detour)
      : site_(site), problem_(problem), detour_(detour), inner_(slice_problem(problem, detour)) {}

  // `largest` has the largest scale byte of each weight row, where those are folded.
  void run_batches(const LinearParams& params, const View& largest) const {
    // Kernels choose the width of their stores from the number of outputs, as if those were whole
    // rows. So a slice that they write takes as many more as leave it the remainder of the whole.
    const int64_t spill = writes_sums() ? 0 : params.n() % 8;
    for (int64_t first = 0; first == 0 || first + spill < params.n(); first += detour_.outputs) {
      const LinearParams part = with_outputs(params, first, detour_.outputs + spill);
      // A weight that is aligned but has ragged rows is one that an outer detour padded.
      Slice slice{part, part, problem_.w_aligned};
      Workspaces workspaces(site_);
      if (detour_.way == Way::kFold) {
        fold(slice, {largest.row(0, first), largest.batch_stride, largest.row_stride}, workspaces);
      } else {
        prepare_w(slice, workspaces);
      }
      for (int64_t token = 0; token < params.x.rows; token += detour_.tokens) {
        run_tokens(slice, token);
      }
    }
  }

 private:
  bool writes_sums() const {
    return detour_.way == Way::kPlanes || detour_.way == Way::kSwap || detour_.way == Way::kTorch;
  }

  void prepare_w(Slice& slice, Workspaces& workspaces) const {
    Matrix& w = slice.params.w;
    const bool along_sum = has_scales_along_sum(slice.params);
    const Way way = detour_.way;
    if (way == Way::kExpand) {
      expand(w, inner_.w_format, along_sum, workspaces);
    } else if (way == Way::kSwap && (along_sum || w.format != inner_.x_format)) {
      expand(w, inner_.x_format, along_sum, workspaces);
    } else if (way == Way::kHalves && !halves_x(problem_)) {
      slice.inexact = halve(w, slice.params.transposed, workspaces);
    } else if (way == Way::kPlanes && planes_of_w(problem_) > 1) {
      split_w(slice, workspaces);
    } else {
      return;
    }
    slice.has_padded_w = true;
  }

  void fold(Slice& slice, [[maybe_unused]] const View& largest, Workspaces& workspaces) const {
    Matrix& w = slice.params.w;
    Matrix folded = new_matrix(workspaces, inner_.w_format, w.batches, w.rows, w.columns);
    folded.global_scale = workspaces.take(w.batches, w.rows, sizeof(float), sizeof(float));
    if constexpr (kWithCuda) cuda::fold(site_.queue, w, largest, folded);
    w = folded;
    slice.has_padded_w = true;
  }

  void run_tokens(Slice slice, int64_t first) const {
    Workspaces workspaces(site_);
    const bool is_part = slice.given.x.rows > detour_.tokens;
    slice.given = with_tokens(slice.given, first, detour_.tokens);
    slice.params = with_tokens(slice.params, first, detour_.tokens);
    if (is_part) slice.params.offsets = slice.given.offsets = offsets(slice, first, 1, workspaces);
    switch (detour_.way) {
      case Way::kPlanes:
        multiply_planes(slice, workspaces);
        break;
      case Way::kSwap:
        multiply_swapped(slice, workspaces);
        break;
      case Way::kTorch:
        multiply_with_torch(slice, workspaces);
        break;
      case Way::kHalves:
        if (halves_x(problem_)) slice.inexact = halve(slice.params.x, false, workspaces);
        multiply(slice.params, slice.has_padded_w);
        // Whether fp16 held every value is known only on the device.
        if constexpr (kWithCuda) cuda::multiply_if_flagged(site_.queue, slice.given, slice.inexact);
        break;
      case Way::kSlices:
      case Way::kExpand:
      case Way::kFold:
        multiply(slice.params, slice.has_padded_w);
        break;
    }
  }

  void multiply_planes(const Slice& slice, Workspaces& workspaces) const {
    const int x_planes = planes_of_x(problem_);
    LinearParams bare = without_epilogue(slice.params, workspaces, x_planes);
    LinearParams whole = slice.given;
    if (has_scales_along_sum(whole)) whole.w.global_scale = {};
    if (x_planes > 1) {
      const Matrix x = bare.x;
      bare.x = new_matrix(workspaces, Format::kBf16, x.batches, x_planes * x.rows, x.columns);
      Rewrite job{Rewriting::kPlanes, x, bare.x};
      job.plane_stride = std::exchange(job.to.codes.row_stride, x_planes * job.to.codes.row_stride);
      if (has_scales_along_sum(slice.params)) job.column_scales = slice.params.w.global_scale;
      rewrite(job);
      bare.offsets = offsets(slice, 0, x_planes, workspaces);
    }
    multiply(bare, slice.has_padded_w);
    cuda::SliceSums sums{Format::kFp32, bare.out.codes, x_planes, planes_of_w(problem_)};
    sums.w_plane_stride = slice.w_plane_step * sums.values.column_stride;
    if (!whole.transposed) sums.values.column_stride *= sums.w_planes;
    finish(sums, whole);
  }

  // A stored row's planes follow it: as rows of their own, or where it is transposed within it.
  void split_w(Slice& slice, Workspaces& workspaces) const {
    const Matrix w = slice.params.w;
    const bool transposed = slice.params.transposed;
    const int64_t width = padded(w.columns);
    slice.params.w = new_matrix(workspaces, Format::kBf16, w.batches, w.rows * (transposed ? 1 : 3),
                                transposed ? 3 * width : w.columns);
    slice.w_plane_step = transposed ? width : 1;
    Rewrite job{Rewriting::kPlanes, w, slice.params.w, has_scales_along_sum(slice.given)};
    job.plane_stride = 2 * width;
    job.to.codes.row_stride = 3 * job.plane_stride;
    rewrite(job);
  }

  void multiply_swapped(const Slice& slice, Workspaces& workspaces) const {
    LinearParams turned;
    turned.x = slice.params.w;
    turned.w = slice.params.x;
    turned.alpha = slice.params.alpha;
    if (slice.params.transposed) {
      std::swap(turned.x.rows, turned.x.columns);
      std::swap(turned.x.codes.row_stride, turned.x.codes.column_stride);
    }
    LinearParams rest = slice.given;
    rest.x.global_scale = rest.w.global_scale = {};
    rest.alpha = 1;
    // With nothing left to add, the product can do the one rounding, and there is less to move.
    const bool is_final = rest.is_plain() && rest.bias.codes.data == nullptr;
    turned.out = new_matrix(workspaces, is_final ? rest.out.format : Format::kFp32,
                            turned.x.batches, turned.x.rows, turned.w.rows);
    multiply(turned, false);
    cuda::SliceSums sums{turned.out.format, turned.out.codes};
    sums.transposed = true;
    sums.is_final = is_final;
    finish(sums, rest);
  }

  void multiply_with_torch(Slice& slice, Workspaces& workspaces) const {
    Matrix& x = slice.params.x;
    if (!info(x.format).dense()) expand(x, problem_.w_format, false, workspaces);
    const LinearParams bare = without_epilogue(slice.params, workspaces, 1);
    if (multiply_by_torch(site_, bare)) {
      finish({Format::kFp32, bare.out.codes}, slice.given);
    } else {
      const Problem problem = problem_for(slice.params, true);
      run_plan(site_, slice.params, problem, choose_or_recall(problem, site_.device));
    }
  }

  // The product that writes nothing but its sums, to a workspace.
  static LinearParams without_epilogue(const LinearParams& params, Workspaces& workspaces,
                                       int x_planes) {
    LinearParams bare;
    bare.x = params.x;
    bare.w = params.w;
    bare.x.global_scale = bare.w.global_scale = {};
    bare.transposed = params.transposed;
    bare.offsets = params.offsets;
    bare.out =
        new_matrix(workspaces, Format::kFp32, bare.x.batches, x_planes * bare.x.rows, bare.n());
    return bare;
  }

  void expand(Matrix& matrix, Format format, bool with_row_scales, Workspaces& workspaces) const {
    Matrix values = new_matrix(workspaces, format, matrix.batches, matrix.rows, matrix.columns);
    rewrite({Rewriting::kValues, matrix, values, with_row_scales});
    if (!with_row_scales) values.global_scale = matrix.global_scale;
    matrix = values;
  }

  // Rows that lie along the sum must share their power of two.
  cuda::Flags halve(Matrix& matrix, bool along_sum, Workspaces& workspaces) const {
    Matrix halves =
        new_matrix(workspaces, Format::kFp16, matrix.batches, matrix.rows, matrix.columns);
    halves.global_scale =
        workspaces.take(matrix.batches, along_sum ? 1 : matrix.rows, sizeof(float), sizeof(float));
    if (along_sum) halves.global_scale.row_stride = 0;
    Rewrite job{Rewriting::kHalves, matrix, halves, along_sum && matrix.has_row_scales()};
    const int64_t rows = matrix.batches * matrix.rows;
    job.inexact = workspaces.take(1, 1, rows, 1).data;
    if (job.with_row_scales || info(matrix.format).scale_bits == 32) job.tolerance = kRoundedScales;
    if (along_sum) {
      job.largest = reinterpret_cast<float*>(
          workspaces.take(1, cuda::kLargestParts, sizeof(float), sizeof(float)).data);
    }
    rewrite(job);
    matrix = halves;
    return {job.inexact, rows};
  }

  View offsets(const Slice& slice, [[maybe_unused]] int64_t first_token,
               [[maybe_unused]] int planes, Workspaces& workspaces) const {
    const LinearParams& params = slice.given;
    if (!params.grouped()) return {};
    const View ends = workspaces.take(1, 1, params.w.batches * int64_t{4}, 4);
    if constexpr (kWithCuda) {
      cuda::shift_offsets(site_.queue, params, first_token, planes,
                          reinterpret_cast<int32_t*>(ends.data));
    }
    return ends;
  }

  Problem problem_for(const LinearParams& params, bool has_padded_w) const {
    Problem problem = problem_of(params);
    problem.w_aligned |= has_padded_w;
    problem.quantizes_x = inner_.quantizes_x;
    if (problem.quantizes_x) problem.x_format = Format::kFp8;
    problem.invariant = inner_.invariant;
    problem.invariant_in_n = inner_.invariant_in_n;
    problem.fast_accum = inner_.fast_accum;
    return problem;
  }

  void multiply(const LinearParams& params, bool has_padded_w) const {
    const Problem problem = problem_for(params, has_padded_w);
    const Plan plan = choose_or_recall(problem, site_.device);
    if (const std::optional<Detour> next = next_detour(detour_, problem, site_.device, plan)) {
      run_detour(site_, params, problem, *next);
    } else {
      run_plan(site_, params, problem, plan);
    }
  }

  void rewrite([[maybe_unused]] const Rewrite& job) const {
    if constexpr (kWithCuda) cuda::rewrite(site_.queue, job);
  }

  void finish([[maybe_unused]] const cuda::SliceSums& sums,
              [[maybe_unused]] const LinearParams& params) const {
    if constexpr (kWithCuda) cuda::finish(site_.queue, sums, params);
  }

  const Site& site_;
  const Problem& problem_;
  const Detour& detour_;
  Problem inner_;  // of the first slice
};

}  // namespace

void run_detour(const Site& site, LinearParams params, const Problem& problem,
                const Detour& detour) {
  Workspaces workspaces(site);
  const View largest =
      detour.way == Way::kFold ? workspaces.take(params.w.batches, params.w.rows, 1, 1) : View{};
  // Mere slices leave it to their plans, which may want x in another layout.
  if (problem.quantizes_x && info(params.x.format).dense() && detour.way != Way::kSlices) {
    const Matrix x = with_contiguous_rows(site.queue, params.x, workspaces);
    params.x = new_matrix(workspaces, Format::kFp8, x.batches, x.rows, x.columns);
    params.x.global_scale = workspaces.take(x.batches, x.rows, sizeof(float), sizeof(float));
    if constexpr (kWithCuda) {
      cuda::quantize_rows(site.queue, x, params.x, RowLayout::kPlain, true, params.w, largest.data,
                          site.feed);
    }
  }
  const Traveller traveller(site, problem, detour);
  if (params.grouped()) {
    traveller.run_batches(params, largest);
    return;
  }
  for (int64_t first = 0; first < params.w.batches; first += detour.batches) {
    traveller.run_batches(with_batches(params, first, detour.batches),
                          {largest.row(first, 0), largest.batch_stride, largest.row_stride});
  }
}
// NOLINTEND(misc-no-recursion)

}  // namespace mxmm::ops
