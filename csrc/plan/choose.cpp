// Lists the plans that may suit a problem, and takes the one with the fewest modelled cycles.
#include "plan/choose.h"

#include <algorithm>
#include <limits>
#include <stdexcept>

#include "plan/blackwell.h"
#include "plan/choose_hopper.h"
#include "plan/costs.h"
#include "plan/decode_row.h"
#include "plan/invariant.h"

namespace mxmm {
namespace {

constexpr int64_t kGroupedSteps = 12;  // for each block

Plan plain_plan(Kernel kernel, int tokens) {
  Plan plan;
  plan.kernel = kernel;
  plan.tokens = tokens;
  return plan;
}

// The fewest stripes, up to `most`, that keep the longest one as short in passes as it can be.
Plan decode_plan(const Problem& problem, int tokens, int split, int64_t most = INT32_MAX,
                 bool tall = false) {
  Plan plan = plain_plan(Kernel::kDecode, tokens);
  plan.tall = tall;
  const auto passes = ceil_div<int64_t>(problem.n, plan.pass_rows());
  plan.split = split;
  plan.stripes = static_cast<int>(ceil_div(passes, ceil_div(passes, std::max<int64_t>(most, 1))));
  plan.prefetch_kib = kPrefetchKib;
  plan.lead = kLeadSteps;
  return plan;
}

// Calls `consider` with the ways to cut the rows that may suit a decode kernel.
template <typename Consider>
void for_each_striping(const Problem& problem, const Device& device, int tokens, bool tall,
                       const Consider& consider) {
  const Plan one_pass = decode_plan(problem, tokens, 1, INT32_MAX, tall);
  if (tall && !has_tall_passes(tokens, x_format_of(problem, one_pass), problem.w_format)) return;
  const int64_t token_blocks = token_tiles(problem, tokens);
  if (problem.grouped && problem.m > device.sms / 4) {
    // The number of tiles is a guess, so blocks are as short as their start allows.
    const auto passes = ceil_div(kGroupedSteps, std::max<int64_t>(steps_of(problem, one_pass), 1));
    const int64_t stripes = std::max(ceil_div<int64_t>(one_pass.stripes, passes),
                                     2 * int64_t{device.sms} / token_blocks);
    consider(decode_plan(problem, tokens, 1, stripes, tall));
    return;
  }
  const auto units = ceil_div<int64_t>(problem.n, decode::unit_rows(one_pass.pass_rows()));
  const auto even = [&](int64_t blocks, int split) {
    Plan plan = one_pass;
    plan.split = split;
    plan.stripes = static_cast<int>(std::clamp(blocks / split / token_blocks, int64_t{1}, units));
    return plan;
  };
  const int code_bits = info(problem.w_format).code_bits;
  // Where only memory limits, many short blocks beat any fixed share: SMs differ in bandwidth.
  if (steps_of(problem, one_pass) >= 8 && blocks_of(problem, one_pass) >= 6 * int64_t{device.sms}) {
    // FP6's stages can be so large that two blocks keep too few bytes in flight.
    const bool starves = code_bits == 6 && with_stages(problem, device, one_pass).stages == 2;
    if (typical_tokens(problem) <= 8 && (problem.grouped || !starves)) {
      if (!tall || problem.grouped) consider(one_pass);
      return;
    }
    if (tokens == 16 && token_blocks == 1 && code_bits == 8) {
      consider(even(4 * int64_t{device.sms}, 1));
      return;
    }
  }
  // A lone block needs full passes to keep enough bytes in flight; two can share the rows evenly.
  consider(decode_plan(problem, tokens, 1, device.sms / token_blocks, tall));
  if (const Plan lone = even(device.sms, 1); lone.stripes > one_pass.stripes) consider(lone);
  consider(even(2 * int64_t{device.sms}, 1));
  // A split pays only while all its blocks run at once.
  const int most_split =
      tall && !problem.grouped ? 1 : std::min(decode::kMaxSplit, device.largest_cluster);
  for (Plan plan = one_pass; plan.split <= most_split; plan.split *= 2) {
    if (plan.split > 1 && blocks_of(problem, plan) > 2 * int64_t{device.sms}) break;
    consider(plan);
    if (plan.split == 2 && !tall) consider(even(2 * int64_t{device.sms}, 2));
    // Stripes of less than a pass bring the idle SMs in. With wider codes a lone block keeps few
    // bytes in flight, until it is long enough for a deeper ring.
    if (problem.grouped || (code_bits >= 8 && steps_of(problem, plan) <= 8)) continue;
    if (plan.split == 2) consider(even(device.sms, 2));
    if (plan.split == 4) consider(even(device.sms_for_large_clusters(), 4));
  }
}

// The fastest of the plans that keep to an order of summation.
Plan choose_in_order(const Problem& problem, const Device& device, const SumOrder& order) {
  const int tokens = order.tokens.value_or(0);
  if (order.kernel == Kernel::kGeneral) return plain_plan(order.kernel, tokens);
  std::optional<Plan> best;
  const auto consider = [&](const Plan& outline) {
    const Plan plan = with_stages(problem, device, outline);
    if (!order.admits(problem, plan) || obstacle(problem, device, plan) != nullptr) return;
    if (!best || cycles(problem, device, plan) < cycles(problem, device, *best)) best = plan;
  };
  if (order.kernel == Kernel::kHopper) {
    best = hopper::choose(problem, device);
  } else if (order.kernel == Kernel::kDecode) {
    for_each_striping(problem, device, tokens, false, consider);
  } else {
    for (const int tile_tokens : {64, 128}) consider(plain_plan(order.kernel, tile_tokens));
  }
  if (!best)
    throw std::length_error("the product has too many tiles for batch_invariant(); split its rows");
  return *best;
}

// `best` follows what `consider` has accepted so far.
template <typename Consider>
void for_each_decode_plan(const Problem& problem, const Device& device, const Plan& best,
                          const Consider& consider) {
  const int64_t m = typical_tokens(problem);
  const auto add = [&](int tokens, bool tall) {
    for_each_striping(problem, device, tokens, tall, consider);
  };
  // One token's routes need the shorter passes to fill every SM, however short K is.
  if (problem.grouped && m <= 4 && (problem.k >= 2048 || problem.m <= 8)) add(8, true);
  if (problem.grouped && m <= 128 && best.kernel == Kernel::kGeneral) add(16, true);
  if (m <= 128 && best.kernel == Kernel::kGeneral) add(m <= 8 && !problem.grouped ? 8 : 16, false);
  // Blackwell's kernels take their shape from these, and have no tall passes.
  if (m <= 8 && !problem.grouped && !device.block_scaled_mma) add(8, true);
  if (m > 16) add(32, false);
}

// Beside the decode kernel, which would first split the weight into planes, or copy it.
bool has_few_rows(const Problem& problem) {
  constexpr int64_t kLeastK = 256;  // for a block's threads to have work
  if (problem.k < kLeastK) return false;
  // Measured on an H100, where a small weight's copy stays in L2.
  if (problem.w_format == Format::kFp32) return problem.m <= kFewRowsTokens;
  return !problem.w_aligned && problem.m <= (problem.n < 2048 ? 2 : 4);
}

Plan choose_freely(const Problem& problem, const Device& device) {
  if (const std::optional<Plan> plan = blackwell::choose(problem, device)) return *plan;
  if (const std::optional<Plan> plan = decode_row::choose(problem, device)) return *plan;
  if (const Plan plan = plain_plan(Kernel::kFewRows, kFewRowsTokens);
      has_few_rows(problem) && obstacle(problem, device, plan) == nullptr) {
    return plan;
  }
  const int64_t m = typical_tokens(problem);
  Plan best = plain_plan(Kernel::kGeneral, m <= 32 ? 16 : 64);
  double best_cycles = std::numeric_limits<double>::infinity();
  const auto consider = [&](const Plan& outline) {
    const double modelled = cycles(problem, device, outline);
    if (modelled >= best_cycles) return;
    const Plan plan = with_stages(problem, device, outline);
    if (obstacle(problem, device, plan) != nullptr) return;
    best = plan;
    best_cycles = modelled;
  };

  if (!problem.transposed) for_each_decode_plan(problem, device, best, consider);
  if (m > (problem.grouped ? 12 : 16) || best.kernel == Kernel::kGeneral) {
    // The Hopper kernel wins once many batches have 17 tokens, or 33 where it goes through K twice.
    if (const std::optional<Plan> plan = hopper::choose(problem, device)) {
      const bool wins = m > 32 || best.kernel == Kernel::kGeneral || x_planes(problem, *plan) == 1;
      return wins ? *plan : best;
    }
  }
  if (problem.transposed) {
    consider(plain_plan(Kernel::kTransposed, transposed::kTokens));
    return best;
  }
  if (m > 16) {
    for (const int tokens : {64, 128, tile::kLargeTokens})
      consider(plain_plan(Kernel::kTile, tokens));
  }
  if (best.kernel == Kernel::kGeneral || (m > 16 && device.has_fast_fp8_mma())) {
    for (const int tokens : {64, 128}) consider(plain_plan(Kernel::kFp8Tile, tokens));
  }
  return best;
}

}  // namespace

Plan choose(const Problem& problem, const Device& device) {
  const std::optional<SumOrder> order = required_order(problem, device);
  return order ? choose_in_order(problem, device, *order) : choose_freely(problem, device);
}

std::vector<Plan> every_plan(const Problem& problem, const Device& device) {
  std::vector<Plan> plans{plain_plan(Kernel::kGeneral, 16), plain_plan(Kernel::kGeneral, 64)};
  const auto add = [&](const Plan& plan) {
    if (obstacle(problem, device, plan) == nullptr) plans.push_back(plan);
  };
  add(plain_plan(Kernel::kFewRows, kFewRowsTokens));
  for (const Kernel kernel : {Kernel::kTile, Kernel::kTransposed, Kernel::kFp8Tile}) {
    for (const int tokens : {64, 128, tile::kLargeTokens}) {
      Plan plan = with_stages(problem, device, plain_plan(kernel, tokens));
      add(plan);
      if (plan.stages == min_stages_of(plan)) continue;
      plan.stages = min_stages_of(plan);
      add(plan);
    }
  }
  for (const int tokens : {8, 16, 32}) {
    for (int split = 1; split <= decode::kMaxSplit; split *= 2) {
      add(with_stages(problem, device, decode_plan(problem, tokens, split)));
    }
    // Few stripes make blocks take several passes: once through the shortest ring.
    Plan plan = with_stages(problem, device, decode_plan(problem, tokens, 1, 3));
    add(plan);
    plan.stages = decode::kMinStages;
    plan.overlap = false;
    add(plan);
  }
  for (const int tokens : {8, 16}) {
    add(with_stages(problem, device, decode_plan(problem, tokens, 1, 2, true)));
    add(with_stages(problem, device, decode_plan(problem, tokens, tokens / 2, INT32_MAX, true)));
  }
  for (const Plan& plan : decode_row::every_plan(problem, device)) add(plan);
  for (const Plan& plan : hopper::every_plan(problem, device)) add(plan);
  for (const Plan& plan : blackwell::every_plan(problem, device)) add(plan);
  if (const std::optional<SumOrder> order = required_order(problem, device)) {
    const auto differs = [&](const Plan& plan) { return !order->admits(problem, plan); };
    plans.erase(std::remove_if(plans.begin(), plans.end(), differs), plans.end());
  }
  return plans;
}

}  // namespace mxmm
