// Ranks the Hopper kernel's tiles, and the ways to deal them, by modelled cycles.
#include "plan/choose_hopper.h"

#include <algorithm>
#include <cmath>

#include "plan/hopper.h"

namespace mxmm::hopper {
namespace {

// Cycles of one SM, fitted to timings on an H100.
constexpr double kLaunch = 6500;
constexpr double kTileEnd = 600;
constexpr double kTileEndPerToken = 8;
constexpr double kGather = 1500;
constexpr double kSumming = 5000;
constexpr double kPartialBytesPerCycle = 1100;  // of all SMs, written and read back
constexpr double kMemoryBytesPerCycle = 1750;   // of all SMs
constexpr double kFetchedBytesPerCycle = 50;    // of one SM

// One warp's cycles for one wgmma. It takes the tensor core for tokens / 2 cycles, and keeps other
// instructions from their registers for more than half of those.
double wgmma_cycles(const Shape& shape) {
  const double tensor = shape.tokens / 2.0;
  double others = shape.x.code_bits == shape.w.code_bits ? 12 : shape.w.scale_bits == 8 ? 33 : 27;
  if (shape.folds()) others += 20;
  if (shape.promotes()) others += tensor / (shape.x.code_bits == 8 ? 3 : 5);
  if (shape.x.scale_bits > 0 && !shape.swapped()) others += tensor;
  return std::max(tensor, others + 0.6 * tensor + 4);
}

// The deepest rings that pay: more weight stages only delay the first one.
Plan with_stages(const Problem& problem, const Device& device, Plan plan) {
  const Shape shape = shape_of(problem, plan);
  const bool beside = plan.deal.needs_summing() && shape.leaves_registers();
  const auto fits = [&] {
    const Layout layout =
        make_layout(shape, plan.x_stages, plan.stages, plan.deal.cluster, problem.scales_aligned);
    return layout.bytes <= device.shared_bytes && (!beside || leaves_room(layout, device));
  };
  plan.stages = shape.w.code_bits > 4 && shape.tokens <= 128 ? 4 : 3;
  plan.x_stages = shape.x_chunks() == 1 ? 6 : shape.x_chunks() * shape.tokens == 256 ? 3 : 4;
  while (!fits() && plan.x_stages > 3) --plan.x_stages;
  while (!fits() && plan.stages > 3) --plan.stages;
  while (!fits() && plan.x_stages > kMinStages) --plan.x_stages;
  return plan;
}

// On an H100, clusters of three or more fit into 120 of its 132 SMs, which lie in groups of 16.
int clusters_at_once(const Device& device, int size) {
  if (size <= 2) return device.sms / size;
  const int usable = device.sms - device.sms / 11;
  return usable / 16 * (16 / size) + usable % 16 / size;
}

// One tile's ways to deal a problem.
class Dealer {
 public:
  Dealer(const Problem& problem, const Device& device, Plan plan, int tokens, int pair)
      : problem_(problem), device_(device), plan_(plan) {
    plan_.tokens = tokens;
    shape_ = shape_of(problem, plan_);
    tiles_ = tiles_of(problem, shape_, pair);
    steps_ = steps_of(problem, shape_, x_planes(problem, plan_));
    plan_.deal.pair = pair;
    plan_.deal.band = 2048 / tokens;
    plan_.deal.prefetch = 2;
  }

  int most_workers() const { return device_.sms / plan_.deal.pair; }

  Plan whole(int workers) const { return dealt(std::min<int64_t>(tiles_, workers), 0, 1); }

  // With `aligned`, no sharer has parts of two tiles.
  Plan shared(int workers, bool aligned) const {
    const int64_t left = tiles_ % workers;
    int64_t sharers = std::min<int64_t>(workers, left * steps_);
    if (aligned && left > 0) sharers -= sharers % left;
    if (sharers <= left) return whole(workers);
    return dealt(tiles_ < workers ? sharers : workers, sharers, 1);
  }

  Plan clustered(int most) const {
    auto size =
        static_cast<int>(std::min({steps_, int64_t{most}, int64_t{1} + 512 / shape_.tokens}));
    while (size > 1 && clusters_at_once(device_, size) < tiles_) --size;
    if (size < 2 || plan_.deal.pair > 1 || shape_.swapped()) return whole(most_workers());
    return dealt(tiles_ * size, tiles_ * size, size);
  }

  double cycles(const Deal& deal) const {
    const int64_t left = deal.sharers > 0 ? tiles_ % deal.workers : 0;
    const auto rounds = static_cast<double>(ceil_div<int64_t>(tiles_ - left, deal.workers));
    const auto share =
        static_cast<double>(ceil_div<int64_t>(left * steps_, std::max(deal.sharers, 1)));
    const double live_tokens = std::min(static_cast<double>(problem_.m), 1.0 * shape_.tokens);
    const double stage_bytes = (kRows + shape_.stage_chunks() * live_tokens) * kChunkRowBytes;
    const double step = std::max(wgmma_cycles(shape_) * 4 * shape_.stage_chunks() * kWarpgroups,
                                 stage_bytes / kFetchedBytesPerCycle);
    const double tile_end = kTileEnd + kTileEndPerToken * shape_.tokens;
    const double compute = rounds * (static_cast<double>(steps_) * step + tile_end) + share * step;
    const double memory = memory_cycles(problem_);
    double total = kLaunch + std::max(compute, memory) + 0.1 * std::min(compute, memory);
    if (deal.cluster > 1) total += kGather + tile_end;
    if (deal.needs_summing()) {
      const int64_t slots = deal.sharers + (deal.sharers % left == 0 ? 0 : left);
      total += kSumming + static_cast<double>(slots) * deal.pair * live_tokens * kRows * 4 /
                              kPartialBytesPerCycle;
    }
    // Sharing x saves a little power, which is what limits long products.
    return deal.pair == 2 ? total * 0.99 + 500 : total;
  }

 private:
  Plan dealt(int64_t workers, int64_t sharers, int cluster) const {
    Plan plan = plan_;
    plan.deal.workers = static_cast<int>(workers);
    plan.deal.sharers = static_cast<int>(sharers);
    plan.deal.cluster = cluster;
    return plan;
  }

  const Problem& problem_;
  const Device& device_;
  Plan plan_;
  Shape shape_{};
  int64_t tiles_, steps_;
};

// Calls `action` with a plan of this kernel and each tile that is built for the problem's formats.
template <typename Action>
void for_each_tile(const Problem& problem, const Device& device, const Action& action) {
  Plan plan;
  plan.kernel = Kernel::kHopper;
  const Format x = x_format_of(problem, plan);
  if (!device.has_wgmma || problem.k == 0 ||
      !takes(x, problem.w_format, problem.transposed, problem.quantizes_x)) {
    return;
  }
  for (const int tokens : kTileTokens) {
    if (has_tile(x, problem.w_format, problem.transposed, tokens)) action(plan, tokens);
  }
}

}  // namespace

double memory_cycles(const Problem& problem) {
  const FormatInfo& w = info(problem.w_format);
  return static_cast<double>(problem.batches * problem.n) * static_cast<double>(problem.k) *
         (w.code_bits + 1.0 * w.scale_bits / w.block) / 8 / kMemoryBytesPerCycle;
}

Choice choose(const Problem& problem, const Device& device) {
  Choice best;
  int covering = INT32_MAX;  // the narrowest tile that holds all the tokens
  for_each_tile(problem, device, [&](const Plan& outline, int tokens) {
    if (tokens > covering) return;
    if (tokens >= problem.m) covering = tokens;
    for (int pair = 1; pair <= (tokens >= 192 && device.sms > 1 ? 2 : 1); ++pair) {
      const Dealer dealer(problem, device, outline, tokens, pair);
      const int workers = dealer.most_workers();
      for (const Plan& candidate : {dealer.whole(workers), dealer.clustered(kMaxCluster),
                                    dealer.shared(workers, true), dealer.shared(workers, false)}) {
        const double cycles = dealer.cycles(candidate.deal);
        if (cycles >= best.cycles) continue;
        const Plan plan = with_stages(problem, device, candidate);
        if (mxmm::obstacle(problem, device, plan) == nullptr) best = {plan, cycles};
      }
    }
  });
  return best;
}

std::vector<Plan> every_plan(const Problem& problem, const Device& device) {
  std::vector<Plan> plans;
  for_each_tile(problem, device, [&](const Plan& outline, int tokens) {
    const Dealer single(problem, device, outline, tokens, 1);
    const Dealer paired(problem, device, outline, tokens, 2);
    const auto add = [&](const Plan& plan) { plans.push_back(with_stages(problem, device, plan)); };
    add(paired.shared(paired.most_workers(), true));
    add(single.shared(single.most_workers(), false));
    if (single.clustered(3).deal.cluster > 1) add(single.clustered(tokens == 64 ? 3 : kMaxCluster));
    // Few workers take many tiles each: through the shortest rings, and in several bands.
    add(tokens % 64 == 0 ? paired.whole(3) : single.shared(5, false));
    plans.back().stages = plans.back().x_stages = kMinStages;
    plans.back().deal.band = 2;
    plans.back().overlap = false;
  });
  return plans;
}

}  // namespace mxmm::hopper
