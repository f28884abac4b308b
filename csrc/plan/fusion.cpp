#include "plan/fusion.h"

#include <algorithm>

namespace mxmm {

bool fuses(const Problem& problem, const Plan& plan) {
  return plan.kernel == Kernel::kDecode && fuses(plan.tokens, problem.x_format) &&
         x_format_of(problem, plan) == problem.x_format;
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

// Every block would normalise every row. On an H100 that beats a launch only for one.
bool fuses_norm(const Problem& problem, const Device& device, const Plan& plan, const Norm& norm) {
  if (!fuses(problem, plan) || !fuses_norms(plan.tokens, problem.x_format) || problem.grouped ||
      problem.m > 1 || problem.k > device.shared_bytes || !norm.comes_in_chunks(problem.x_format)) {
    return false;
  }
  // Blocks that were to share an SM must still fit.
  const int half = device.shared_bytes_per_sm / 2 - 1024;
  return normed_layout(problem, plan, norm).bytes <=
         (shared_bytes_of(problem, plan) <= half ? half : device.shared_bytes);
}

}  // namespace mxmm
