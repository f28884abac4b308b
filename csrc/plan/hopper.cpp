#include "plan/hopper.h"

#include <algorithm>
#include <sstream>
#include <utility>

#include "plan/params.h"

namespace mxmm::hopper {
namespace {

// The copy engine counts a row's bytes in 32 bits.
constexpr int64_t kMaxN = int64_t{1} << 28;
// A larger copy of x could cost the caller more in memory than it saves in time.
constexpr double kMaxReorderedBytes = 256 << 20;

const char* split_obstacle(const Problem& problem, const Plan& plan, const Shape& shape) {
  const Deal& deal = plan.deal;
  const int64_t tiles = tiles_of(problem, shape, deal.pair);
  const int64_t most = problem.grouped
                           ? most_token_tiles(problem.batches, problem.m, shape.tokens) *
                                 ceil_div<int64_t>(problem.n, kRows)
                           : tiles;
  if (most > INT32_MAX) return "there are too many tiles";
  if (problem.grouped && deal.sharers > 0) return "a group's tiles go whole to their workers";
  if (problem.grouped && deal.pair > 1 &&
      (!shape.is_wide() || shape.tokens % kGroupBoxTokens != 0)) {
    return "only wide tiles of whole boxes pair up for groups";
  }
  if (problem.grouped && shape.swapped()) return "that tile takes no groups";
  if (deal.cluster < 1 || deal.cluster > kMaxCluster) return "a cluster has 1 to 8 blocks";
  if (deal.cluster > 1 &&
      (deal.pair > 1 || deal.sharers != tiles * deal.cluster || deal.workers != deal.sharers)) {
    return "clusters that split K need one tile each";
  }
  if (shape.inbox_bytes(deal.cluster) > layout_of(problem, plan).out_offset) {
    return "the rings are too small for a cluster's sums";
  }
  if (deal.sharers == 0) return nullptr;
  if (shape.swapped() && deal.needs_summing()) return "only clusters split this tile's K";
  const int64_t shared = deal.shared_tiles(tiles);
  const int64_t steps = shared * steps_of(problem, shape, x_planes(problem, plan));
  if (deal.sharers < shared || deal.sharers > std::min<int64_t>(deal.workers, steps)) {
    return "each sharer needs at least one stage and at most one tile";
  }
  const int64_t shares = deal.cluster > 1 ? deal.cluster : deal.sharers;
  return (steps + 1) * shares >= UINT32_MAX ? "K is too long to split" : nullptr;
}

}  // namespace

Shape shape_of(const Problem& problem, const Plan& plan) {
  return shape_of(x_format_of(problem, plan), problem.w_format, problem.transposed, plan.tokens,
                  plan.reorders_x);
}

Layout layout_of(const Problem& problem, const Plan& plan) {
  return make_layout(shape_of(problem, plan), plan.x_stages, plan.stages, plan.deal.cluster,
                     problem.scales_aligned);
}

bool keeps_sums(const Problem& problem, const Plan& plan) {
  const Shape shape = shape_of(problem, plan);
  return problem.fast_accum && problem.quantizes_x &&
         (shape.folds() || (shape.may_keep_sums() && !problem.invariant));
}

int64_t tiles_of(const Problem& problem, const Shape& shape, int pair) {
  Problem turned = problem;
  if (shape.swapped()) std::swap(turned.m, turned.n);
  return token_tiles(turned, shape.tokens) * ceil_div<int64_t>(turned.n, kRows * pair);
}

int64_t steps_of(const Problem& problem, const Shape& shape, int planes) {
  return ceil_div<int64_t>(problem.k, shape.stage_k()) * planes;
}

int64_t partial_sums_bytes(const Problem& problem, const Plan& plan) {
  const Deal& deal = plan.deal;
  if (plan.kernel != Kernel::kHopper || !deal.needs_summing()) return 0;
  const Shape shape = shape_of(problem, plan);
  const int64_t shared = deal.shared_tiles(tiles_of(problem, shape, deal.pair));
  return (deal.sharers + shared - 1) * deal.pair * shape.capacity() * kRows * 4;
}

double reordered_bytes(const Problem& problem, const Plan& plan) {
  if (plan.kernel != Kernel::kHopper || !plan.reorders_x) return 0;
  const int64_t matrices = (problem.grouped ? 1 : problem.batches) * x_planes(problem, plan);
  return static_cast<double>(matrices * problem.m) * 2 *
         static_cast<double>(shape_of(problem, plan).padded_k(problem.k));
}

int64_t workspace_bytes(const Problem& problem, const Plan& plan) {
  return partial_sums_bytes(problem, plan) + static_cast<int64_t>(reordered_bytes(problem, plan)) +
         (folds(problem, plan) ? problem.batches * problem.n : 0);
}

const char* obstacle(const Problem& problem, const Device& device, const Plan& plan) {
  if (!device.has_wgmma) return "it needs a Hopper GPU and a build for sm_90a";
  const Format x = x_format_of(problem, plan);
  const bool is_tile = std::count(kTileTokens.begin(), kTileTokens.end(), plan.tokens) > 0;
  if (!is_tile || !takes(x, problem.w_format, problem.transposed, problem.quantizes_x) ||
      !has_tile(x, problem.w_format, problem.transposed, plan.tokens, plan.reorders_x)) {
    return "no such kernel multiplies these formats exactly";
  }
  const Shape shape = shape_of(problem, plan);
  if (shape.folds() && plan.tokens > kMostFp32CarryTokens && !problem.fast_accum) {
    if (problem.k > kMostBf16CarryK) return "so wide a tile can't carry so long a sum";
    if (problem.invariant) return "so wide a tile carries its sums in another way";
  }
  if (reordered_bytes(problem, plan) > kMaxReorderedBytes) return "x is too large to reorder";
  if (problem.n > kMaxN) return "N is above 2^28";
  if (std::min(plan.stages, plan.x_stages) < kMinStages ||
      std::max(plan.stages, plan.x_stages) > kMaxStages) {
    return "the Hopper kernel takes 2 to 8 stages";
  }
  const Deal& deal = plan.deal;
  // A cluster that splits K ends with its one tile, so the card may take them in waves.
  if (deal.pair < 1 || deal.pair > 2 || deal.workers < 1 ||
      (deal.cluster == 1 && deal.workers > device.sms / deal.pair)) {
    return "workers are one block or two, with an SM for each";
  }
  if (deal.band < 1 || deal.prefetch < 0 || deal.prefetch > kMaxStages) {
    return "the band or the prefetch is out of range";
  }
  return split_obstacle(problem, plan, shape);
}

std::string describe(const Problem& problem, const Plan& plan) {
  const Shape shape = shape_of(problem, plan);
  const Deal& deal = plan.deal;
  std::ostringstream text;
  text << "hopper: wgmma" << (shape.x.code_bits == 8 ? " on fp8 tensor cores" : "")
       << (shape.folds() ? " with block scales folded in" : "");
  if (keeps_sums(problem, plan)) {
    text << ", which keep the sums";
  } else if (shape.folds()) {
    text << ", in runs of " << kRunChunks * shape.chunk_k() << " terms";
    if (plan.tokens > kMostFp32CarryTokens) text << " whose upper bits are carried in bf16";
  }
  text << ", tiles of " << (shape.swapped() ? kRows : plan.tokens) << " tokens x "
       << (shape.swapped() ? plan.tokens : kRows) << (problem.transposed ? " columns" : " rows")
       << " on " << deal.workers << (deal.pair == 2 ? " pairs of blocks" : " blocks");
  if (deal.cluster > 1) text << ", K over clusters of " << deal.cluster;
  if (deal.needs_summing()) {
    text << ", K of " << deal.shared_tiles(tiles_of(problem, shape, deal.pair)) << " tiles over "
         << deal.sharers;
  }
  text << ", " << plan.stages << " weight stages of K = " << shape.stage_k() << " in "
       << ceil_div(layout_of(problem, plan).bytes, 1024) << " KiB";
  return text.str();
}

}  // namespace mxmm::hopper
