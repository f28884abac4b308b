#include "plan/fusion.h"

#include <algorithm>

#include "plan/decode_row.h"
#include "plan/hopper.h"

namespace mxmm {

bool fuses(const Problem& problem, const Plan& plan) {
  const bool is_decode = plan.kernel == Kernel::kDecode || plan.kernel == Kernel::kDecodeRow;
  return is_decode && fuses(plan.tokens, problem.x_format) &&
         x_format_of(problem, plan) == problem.x_format;
}

bool fuses_activation(const Problem& problem, const Plan& plan, const Matrix& w,
                      const Activation& activation) {
  if (plan.kernel != Kernel::kHopper) return fuses(problem, plan);
  // A gate and its up would fall into other tiles than they do without it, and only stream-K sums
  // one tile in another order than the next.
  if (plan.deal.needs_summing() || x_format_of(problem, plan) != problem.x_format) return false;
  // The copy engine is given the pairs of rows of all batches as one series.
  const bool has_one_series =
      w.batches == 1 ||
      (w.codes.batch_stride == w.rows * w.codes.row_stride && w.batches * w.rows <= INT32_MAX);
  return hopper::shape_of(problem, plan).gates() && activation.function == Function::kSilu &&
         activation.gates != Gates::kAll && problem.n % hopper::kGatedRows == 0 && has_one_series;
}

NormedLayout normed_layout(const Problem& problem, const Plan& plan, const Norm& norm) {
  NormedLayout layout{stage_of(problem, plan)};
  Stage& stage = layout.stage;
  const int x_bytes = stage.codes_offset;
  const auto steps = static_cast<int>(ceil_div<int64_t>(problem.k, int64_t{stage.k} * plan.split));
  layout.weight_offset = steps * plan.split * x_bytes;
  layout.partials_offset = layout.weight_offset + static_cast<int>(norm.weight_bytes());
  // Warps also read where a step's other tokens would be, and that must not be in the ring.
  const int end = std::max(layout.partials_offset + kNormPartialsBytes,
                           layout.weight_offset + (plan.tokens - 1) * x_bytes);
  layout.ring_offset = ceil_div(end, 128) * 128;
  layout.bytes = layout.ring_offset + shared_bytes_of(problem, plan) - plan.stages * x_bytes;
  // The codes alone leave room for the sums.
  stage.codes_offset = 0;
  stage.scales_offset -= x_bytes;
  stage.bytes -= x_bytes;
  return layout;
}

bool fuses_norm(const Problem& problem, const Device& device, const Plan& plan, const Norm& norm) {
  if (problem.grouped || !norm.comes_in_chunks(problem.x_format)) return false;
  if (plan.kernel == Kernel::kDecodeRow) {
    return fuses(problem, plan) &&
           decode_row::layout_of(problem, plan, &norm).bytes <= device.shared_bytes;
  }
  // Every block would normalise every row. On an H100 that beats a launch only for one.
  if (!fuses(problem, plan) || !fuses_norms(plan.tokens, problem.x_format) || problem.m > 1 ||
      problem.k > device.shared_bytes) {
    return false;
  }
  // Blocks that were to share an SM must still fit.
  const int half = device.shared_bytes_per_sm / 2 - 1024;
  return normed_layout(problem, plan, norm).bytes <=
         (shared_bytes_of(problem, plan) <= half ? half : device.shared_bytes);
}

}  // namespace mxmm
