// Ranks the Hopper kernel's tiles, and the ways to deal them, by modelled cycles.
#include "plan/choose_hopper.h"

#include <algorithm>
#include <array>
#include <limits>

#include "plan/hopper.h"
#include "plan/invariant.h"

namespace mxmm::hopper {
namespace {

// Cycles of one SM, fitted to timings of 20 shapes with 17 to 2049 tokens on an H100. What every
// plan pays alike, such as the launch, is left out.
constexpr double kTileEndPerToken = 8;
constexpr double kGather = 2100;
constexpr double kGatheredBytesPerCycle = 25.6;
constexpr double kHalving = 750;  // of the sums; see gather.cuh
constexpr double kSumming = 5200;
constexpr double kCrowdedSumming = 1500;       // its blocks pile up on SMs that were left idle
constexpr double kPartialBytesPerCycle = 950;  // of all SMs, written and read back
constexpr double kMemoryBytesPerCycle = 1900;  // of all SMs
constexpr double kFetchedBytesPerCycle = 40;   // of one SM
constexpr double kUnhiddenShare = 0.17;        // of the lesser of computing and reading
// Sharers at different places in K no longer find each other's reads in L2.
constexpr double kDriftSlowdown = 1.1;
// Sharing x saves a little power, which is what limits long products.
constexpr double kPairSpeedup = 0.985;
constexpr double kPairStart = 700;
// A narrower tile decodes each weight more often, which costs power even where it takes no time.
constexpr double kLongProduct = 2e11;  // multiplications
constexpr double kNarrowTilePower = 0.16;
// The kernel that reorders x.
constexpr double kReordering = 1200;
constexpr double kReorderedBytesPerCycle = 700;
constexpr double kSummingAfter = 2500;    // reordering leaves the summing kernel no room to wait in
constexpr int kLargestInbox = 168 << 10;  // what the rings of a wide tile are sure to hold
constexpr int kShortShareK = 3072;  // columns of a block up to which its fixed costs matter most
// Groups' wide tiles differ in their time, and some blocks draw more than their share of long ones.
constexpr double kUnevenTiles = 1.04;
// They also drift apart, and then each fetches x from L2 for itself, unless a pair shares that.
constexpr double kUnpairedTiles = 1.07;
constexpr double kWaveStart = 3000;  // an estimate: nothing overlaps a later block's first fetch

// One warp's cycles for one wgmma. It takes the tensor core for tokens / 2 cycles, and holds other
// instructions up for more than half of those.
double wgmma_cycles(const Shape& shape, bool keeps_sums) {
  const double tensor = shape.tokens / 2.0;
  if (shape.folds()) {
    const double decoding = shape.w.code_bits == 4 ? 38 : shape.w.code_bits == 6 ? 68 : 46;
    const double carrying = keeps_sums ? 0 : shape.tokens > kMostFp32CarryTokens ? 0.1 : 0.03;
    return std::max(tensor, decoding + std::max((0.68 + carrying) * tensor, 30.0));
  }
  double others = shape.w.scale_bits == 8 ? 40 : 35;
  if (shape.x.code_bits == shape.w.code_bits) others = 28;
  if (shape.w.code_bits == 6) others += shape.reordered ? 5 : 14;
  if (shape.reordered) others -= shape.tokens > 64 ? 11 : shape.w.block == Nvfp4::kBlock ? 10 : 7;
  if (shape.transposed && !shape.w.dense()) others += 17;
  if (shape.promotes() && !keeps_sums) others += tensor / 4;
  if (shape.x.scale_bits > 0 && !shape.swapped()) others += 0.6 * tensor;
  return std::max(tensor, others + 0.61 * tensor);
}

double memory_cycles(const Problem& problem) {
  const FormatInfo& w = info(problem.w_format);
  return static_cast<double>(problem.batches * problem.n) * static_cast<double>(problem.k) *
         (w.code_bits + 1.0 * w.scale_bits / w.block) / 8 / kMemoryBytesPerCycle;
}

bool is_long_product(const Problem& problem) {
  const auto outputs = static_cast<double>(problem.batches * problem.n);
  return !problem.grouped &&
         outputs * static_cast<double>(problem.m) * static_cast<double>(problem.k) > kLongProduct;
}

// The deepest rings that pay: more weight stages only delay the first one.
Plan with_stages(const Problem& problem, const Device& device, Plan plan) {
  const Shape shape = shape_of(problem, plan);
  const bool beside = plan.deal.needs_summing() && shape.leaves_registers();
  // A cluster's inbox of its own saves a fixed time, and a deeper ring of x a share of each step.
  const bool is_long = problem.k > int64_t{kShortShareK} * plan.deal.cluster;
  const bool wants_inbox = shape.inbox_bytes(plan.deal.cluster) <= kMaxInboxBytes && !is_long;
  const auto fits = [&] {
    const Layout layout =
        make_layout(shape, plan.x_stages, plan.stages, plan.deal.cluster, problem.scales_aligned);
    if (wants_inbox && layout.inbox_offset == 0) return false;
    return layout.bytes <= device.shared_bytes && (!beside || leaves_room(layout, device));
  };
  const bool is_fast = shape.w.code_bits > 4 || shape.folds() || (shape.reordered && is_long);
  plan.stages = is_fast && shape.tokens <= 128 ? 4 : 3;
  plan.x_stages = shape.folds() ? kMaxStages : shape.x_chunks() == 1 ? 6 : 4;
  // A narrow tile is through these stages so soon that only more of them cover memory's latency.
  if (is_long && shape.w.code_bits > 4 && shape.tokens <= 64 && !shape.transposed) {
    plan.stages = shape.w.code_bits == 6 ? 6 : 5;
    plan.x_stages = shape.x_chunks() == 1 ? kMaxStages : plan.stages;
  }
  while (!fits() && plan.x_stages > 4) --plan.x_stages;
  while (!fits() && plan.stages > 3) --plan.stages;
  while (!fits() && plan.x_stages > kMinStages) --plan.x_stages;
  return plan;
}

// A cluster lies within one group of SMs, and an H100's groups have 16 to offer.
int clusters_at_once(const Device& device, int size) {
  if (size <= 2) return device.sms / size;
  const int usable = device.sms_for_large_clusters();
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
    plan_.deal.prefetch = shape_.stage_chunks() == 4 ? 1 : 2;
  }

  int most_workers() const { return device_.sms / plan_.deal.pair; }

  Plan whole(int workers) const {
    return dealt(problem_.grouped ? workers : std::min<int64_t>(tiles_, workers), 0, 1);
  }

  // With `aligned`, no sharer has parts of two tiles.
  Plan shared(int workers, bool aligned) const {
    const int64_t left = tiles_ % workers;
    int64_t sharers = std::min<int64_t>(workers, left * steps_);
    if (aligned && left > 0) sharers -= sharers % left;
    if (sharers <= left) return whole(workers);
    return dealt(tiles_ < workers ? sharers : workers, sharers, 1);
  }

  Plan clustered(int most) const {
    int size = std::min({most, largest_cluster(), device_.largest_cluster});
    while (size > 1 && clusters_at_once(device_, size) < tiles_) --size;
    if (size < 2 || plan_.deal.pair > 1) return whole(most_workers());
    return dealt(tiles_ * size, tiles_ * size, size);
  }

  // Clusters of this very size, even if the card must take them in several waves.
  Plan in_waves(int size) const {
    if (size < 2 || size > largest_cluster() || plan_.deal.pair > 1 || tiles_ > INT32_MAX / size)
      return whole(most_workers());
    return dealt(tiles_ * size, tiles_ * size, size);
  }

  double cycles(const Deal& deal) const {
    const int64_t left = deal.shared_tiles(tiles_);
    const auto rounds = static_cast<double>(ceil_div<int64_t>(tiles_ - left, deal.workers));
    const double live_tokens = static_cast<double>(
        std::min<int64_t>(shape_.swapped() ? problem_.n : problem_.m, typical_shape().tokens));
    const double stage_bytes =
        shape_.code_bytes() + shape_.stage_chunks() * live_tokens * kChunkRowBytes;
    const double step = std::max(wgmma_cycles(typical_shape(), keeps_sums(problem_, plan_)) * 4 *
                                     shape_.stage_chunks() * kWarpgroups,
                                 stage_bytes / kFetchedBytesPerCycle);
    const double tile_end = kTileEndPerToken * typical_shape().tokens;
    const bool straddles = left > 0 && deal.sharers % left != 0;
    const double share = left > 0 ? longest_share(deal.sharers, left, step, tile_end) : 0;
    double compute = rounds * (static_cast<double>(steps_) * step + tile_end) + share;
    if (problem_.grouped && shape_.is_wide())
      compute *= kUnevenTiles * (deal.pair == 1 ? kUnpairedTiles : 1);
    if (deal.pair == 2) compute = compute * kPairSpeedup + kPairStart;
    if (is_long_product(problem_)) compute *= 1 + kNarrowTilePower * (1 - shape_.tokens / 256.0);
    // The last round may have too few blocks to draw what the memory could give.
    const int64_t last_tiles = (tiles_ - 1) % deal.workers + 1;
    const double earlier = 1 - static_cast<double>(last_tiles) / static_cast<double>(tiles_);
    const double last_round = left > 0 ? share : static_cast<double>(steps_) * step;
    const double memory = std::max(
        memory_cycles(problem_), earlier > 0 ? earlier * memory_cycles(problem_) + last_round : 0);
    double total = std::max(compute, memory) + kUnhiddenShare * std::min(compute, memory);
    if (deal.cluster > 1) {
      const double gather = kGather + tile_end + kHalving * (shape_.sum_parts(deal.cluster) - 1) +
                            shape_.inbox_bytes(deal.cluster) / kGatheredBytesPerCycle;
      const int64_t later_waves =
          (tiles_ - 1) / std::max(clusters_at_once(device_, deal.cluster), 1);
      total += gather + static_cast<double>(later_waves) * (kWaveStart + compute + gather);
    } else if (deal.needs_summing()) {
      const auto slots = static_cast<double>((deal.sharers + (straddles ? left : 0)) * deal.pair);
      total += kSumming + slots * live_tokens * kRows * sizeof(float) / kPartialBytesPerCycle;
      if (shape_.leaves_registers() && deal.workers < most_workers()) total += kCrowdedSumming;
    }
    if (shape_.reordered) {
      total += kReordering + reordered_bytes(problem_, plan_) / kReorderedBytesPerCycle;
      if (deal.needs_summing() && shape_.tokens <= 64) total += kSummingAfter;
    }
    return total;
  }

 private:
  // In cycles, without the end of its last segment.
  double longest_share(int64_t sharers, int64_t tiles, double step, double tile_end) const {
    const int64_t lead = lead_steps(sharers, tiles, steps_);
    const double leader = static_cast<double>(ceil_div(lead, sharers / tiles)) * step;
    const int64_t others = sharers % tiles;
    if (others == 0) return leader;
    const int64_t earlier_tails = tiles / others;
    const bool drifts = problem_.m > shape_.tokens || problem_.transposed;
    return std::max(leader, static_cast<double>(ceil_div((steps_ - lead) * tiles, others)) * step *
                                    (drifts ? kDriftSlowdown : 1) +
                                static_cast<double>(earlier_tails) * tile_end);
  }

  // A group's wide tiles share its tokens evenly, and each runs no wider than it needs to.
  Shape typical_shape() const {
    Shape shape = shape_;
    if (problem_.grouped && shape.is_wide()) {
      const int64_t mean = problem_.m / token_tiles(problem_, shape.tokens) + 8;
      shape.tokens = static_cast<int>(std::clamp<int64_t>(mean, kMostNarrowTokens, shape.tokens));
    }
    return shape;
  }

  int largest_cluster() const {
    int size = static_cast<int>(std::min<int64_t>(steps_, kMaxCluster));
    while (shape_.inbox_bytes(size) > kLargestInbox) --size;
    return size;
  }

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
    for (const bool reordered : {false, true}) {
      plan.reorders_x = reordered;
      if (has_tile(x, problem.w_format, problem.transposed, tokens, reordered))
        action(plan, tokens);
    }
  }
}

// A wider tile gains nothing unless fewer of them hold the tokens than the `least` of narrower
// ones.
bool may_gain(const Problem& problem, const Shape& shape, int64_t least) {
  if (shape.tokens < 64 && typical_tokens(problem) > shape.tokens) return false;
  const auto count = ceil_div<int64_t>(problem.m, shape.tokens);
  if (count >= least && (count == 1 || !shape.swapped())) return false;
  // Groups' tiles take the width that they need, so only the widest of each kind of carry counts.
  return !problem.grouped || !shape.is_wide() || count == 1 ||
         shape.tokens == kMostFp32CarryTokens || shape.tokens == kWideTokens;
}

// Sharing x pays where fetching it is a large part of a step, and FP8 steps take half the time.
int largest_pair(const Shape& shape, const Device& device) {
  const int least_tokens = shape.x.code_bits == 8 ? 128 : 168;
  return shape.tokens >= least_tokens && std::min(device.sms, device.largest_cluster) > 1 ? 2 : 1;
}

}  // namespace

std::optional<Plan> choose(const Problem& problem, const Device& device) {
  std::optional<Plan> best;
  double best_cycles = std::numeric_limits<double>::infinity();
  const std::optional<SumOrder> order = required_order(problem, device);
  std::array<int64_t, 2> fewest{INT64_MAX, INT64_MAX};  // tiles of tokens, for each order of x
  for_each_tile(problem, device, [&](const Plan& outline, int tokens) {
    Plan widened = outline;
    widened.tokens = tokens;
    const Shape shape = shape_of(problem, widened);
    int64_t& least = fewest.at(outline.reorders_x ? 1 : 0);
    if (!may_gain(problem, shape, least)) return;
    least = ceil_div<int64_t>(problem.m, tokens);
    for (int pair = 1; pair <= largest_pair(shape, device); ++pair) {
      const Dealer dealer(problem, device, outline, tokens, pair);
      const int workers = dealer.most_workers();
      for (const Plan& candidate :
           {dealer.whole(workers),
            order ? dealer.in_waves(order->split) : dealer.clustered(kMaxCluster),
            dealer.shared(workers, true), dealer.shared(workers, false)}) {
        if (order && !order->admits(problem, candidate)) continue;
        const double cycles = dealer.cycles(candidate.deal);
        if (cycles >= best_cycles) continue;
        const Plan plan = with_stages(problem, device, candidate);
        if (mxmm::obstacle(problem, device, plan) != nullptr) continue;
        best = plan;
        best_cycles = cycles;
      }
    }
  });
  return best;
}

double cycles(const Problem& problem, const Device& device, const Plan& plan) {
  return Dealer(problem, device, plan, plan.tokens, plan.deal.pair).cycles(plan.deal);
}

std::vector<Plan> every_plan(const Problem& problem, const Device& device) {
  std::vector<Plan> plans;
  for_each_tile(problem, device, [&](const Plan& outline, int tokens) {
    const Dealer single(problem, device, outline, tokens, 1);
    const Dealer paired(problem, device, outline, tokens, 2);
    const auto add = [&](const Plan& plan) { plans.push_back(with_stages(problem, device, plan)); };
    // Widths in between differ only in their main loop, and in ending within a box of outputs.
    if (tokens > 160 && tokens % 32 != 0) {
      if (problem.grouped) return;
      add(tokens % 24 == 0   ? single.clustered(2)
          : tokens % 24 == 8 ? paired.whole(3)
                             : paired.shared(paired.most_workers(), false));
      return;
    }
    if (problem.grouped) {
      add(single.whole(tokens % 64 == 0 ? single.most_workers() : 3));
      add(paired.whole(tokens % 64 == 0 ? 3 : paired.most_workers()));
      return;
    }
    if (const std::optional<SumOrder> order = required_order(problem, device)) {
      add(single.in_waves(order->split));
    }
    const bool alternate = tokens % 96 == 0 || tokens == 64;
    add(paired.shared(paired.most_workers(), !alternate));
    add(single.shared(single.most_workers(), alternate));
    if (single.clustered(3).deal.cluster > 1) add(single.clustered(3));
    // Larger clusters gather their sums in another way.
    if (const Plan wide = single.clustered(kMaxCluster); wide.deal.cluster > 3) add(wide);
    // Few workers take many tiles each: through the shortest rings, and in several bands.
    add(tokens % 64 == 0 ? paired.whole(3)
        : tokens == 96   ? single.whole(3)
                         : single.shared(5, false));
    plans.back().stages = plans.back().x_stages = kMinStages;
    plans.back().deal.band = 2;
    plans.back().overlap = false;
  });
  return plans;
}

}  // namespace mxmm::hopper
