// Nothing here was timed. The native kernels have the pipelines of the portable ones, so a plan
// takes the tiles, stripes and split that those would get for the same weight, and only fits its
// own stages to the card. That is an estimate: it carries an H100's costs over.
#include "plan/blackwell.h"

#include <algorithm>

#include "plan/choose.h"

namespace mxmm::blackwell {
namespace {

// batch_invariant() fixes its orders of summation among the portable kernels.
bool applies(const Problem& problem, const Device& device) {
  return device.block_scaled_mma && !problem.invariant && problem.w_aligned &&
         takes(problem.x_format, problem.w_format);
}

// The same product for kernels that decode the weight.
Problem portable_twin(Problem problem) {
  problem.x_format = Format::kBf16;
  problem.quantizes_x = false;
  return problem;
}

// The deepest ring, up to the plan's, that leaves half of the SM to a second block if there is one.
Plan with_stages(const Problem& problem, const Device& device, Plan plan) {
  const bool is_tile = plan.kernel == Kernel::kBlackwellTile;
  const int64_t row_blocks =
      is_tile ? ceil_div<int64_t>(problem.n, tile::kRows) : int64_t{plan.stripes} * plan.split;
  const bool alone = token_tiles(problem, plan.tokens) * row_blocks <= device.sms;
  const int budget = alone ? device.shared_bytes : device.shared_bytes_per_sm / 2 - 1024;
  while (plan.stages > min_stages_of(plan) && shared_bytes_of(problem, plan) > budget) {
    --plan.stages;
  }
  return plan;
}

// The native plan of the same shape, if there is one that can run.
std::optional<Plan> native(const Problem& problem, const Device& device, Plan plan) {
  if (plan.kernel != Kernel::kDecode && plan.kernel != Kernel::kTile) return std::nullopt;
  plan.kernel = plan.kernel == Kernel::kTile ? Kernel::kBlackwellTile : Kernel::kBlackwellDecode;
  if (blackwell::obstacle(problem, device, plan) != nullptr) return std::nullopt;
  plan = with_stages(problem, device, plan);
  if (mxmm::obstacle(problem, device, plan) != nullptr) return std::nullopt;
  return plan;
}

}  // namespace

const char* obstacle(const Problem& problem, const Device& device, const Plan& plan) {
  if (!device.block_scaled_mma) return "it needs Blackwell's block-scaled tensor cores";
  if (!is_built(plan.kernel, plan.tokens, kernel_format(x_format_of(problem, plan)),
                kernel_format(problem.w_format))) {
    return "no such kernel multiplies these formats exactly";
  }
  if (!problem.w_aligned) {
    return "the weight's rows are not contiguous, aligned multiples of 16 bytes";
  }
  if (plan.kernel == Kernel::kBlackwellTile) return nullptr;
  if (plan.tall) return "no such kernel has tall passes";
  // Memory sets the pace for few tokens, so those weights lose nothing on the portable kernel.
  return info(problem.w_format).scale_bits == 0 ? "that kernel needs a weight with block scales"
                                                : nullptr;
}

Stage stage_of(const Problem& problem, const Plan& plan) {
  const FormatInfo& x = info(kernel_format(x_format_of(problem, plan)));
  const FormatInfo& w = info(kernel_format(problem.w_format));
  if (plan.kernel == Kernel::kBlackwellTile) return tile_stage(x, w, plan.tokens, plan.stages);
  return decode_stage(x, w, plan.tokens,
                      static_cast<int>(std::min<int64_t>(problem.m, plan.tokens)),
                      problem.scales_aligned);
}

const char* kind_of(const Problem& problem) {
  const Format x = x_format_for(problem.x_format, problem.w_format);
  return x == Format::kNvfp4 ? "mxf4nvf4" : x == Format::kMxfp4 ? "mxf4" : "mxf8f6f4";
}

std::optional<Plan> choose(const Problem& problem, const Device& device) {
  if (!applies(problem, device)) return std::nullopt;
  Plan plan = mxmm::choose(portable_twin(problem), device);
  if (plan.kernel == Kernel::kTile) plan.stages = tile::kMaxStages;
  // Scales of x make a stage larger than the twin's, which may leave no room for a large inbox.
  while (plan.split > 1 && !native(problem, device, plan)) plan.split /= 2;
  return native(problem, device, plan);
}

std::vector<Plan> every_plan(const Problem& problem, const Device& device) {
  std::vector<Plan> plans;
  if (!applies(problem, device)) return plans;
  Device roomy = device;
  roomy.shared_bytes *= 2;  // the twin's stages are larger, and must not rule a shape out
  for (const Plan& portable : mxmm::every_plan(portable_twin(problem), roomy)) {
    if (portable.kernel != Kernel::kDecode) continue;
    if (const std::optional<Plan> plan = native(problem, device, portable)) plans.push_back(*plan);
  }
  for (const int tokens : {64, 128}) {
    for (const int stages : {tile::min_stages(tokens), tile::kMaxStages}) {
      Plan plan;
      plan.kernel = Kernel::kTile;
      plan.tokens = tokens;
      plan.stages = stages;
      if (const std::optional<Plan> tiled = native(problem, device, plan)) plans.push_back(*tiled);
    }
  }
  return plans;
}

}  // namespace mxmm::blackwell
