#include "plan/decode_row.h"

#include <algorithm>

#include "plan/fusion.h"

namespace mxmm::decode_row {
namespace {

// Measured on an H200.
constexpr int kPrefetchKib = 16;
constexpr int kLeadTurns = 1;
// With more matrices or routes, whole numbers of stripes would leave many SMs idle.
constexpr int64_t kMostTiles = 16;
constexpr int64_t kMostRoutes = 8;  // more would often share an expert

int64_t tiles_of(const Problem& problem) {
  return problem.grouped ? problem.m : problem.batches * problem.m;
}

Plan plan_with(const Problem& problem, int64_t stripes) {
  Plan plan;
  plan.kernel = Kernel::kDecodeRow;
  plan.tokens = 1;
  plan.stripes = static_cast<int>(std::max<int64_t>(std::min(stripes, problem.n / kQuadRows), 1));
  plan.prefetch_kib = kPrefetchKib;
  plan.lead = kLeadTurns;
  return plan;
}

}  // namespace

int64_t stripe_rows(const Problem& problem, const Plan& plan) {
  return ceil_div<int64_t>(problem.n / kQuadRows, plan.stripes) * kQuadRows;
}

Layout layout_of(const Problem& problem, const Plan& plan, const Norm* norm) {
  const int rows = std::max(static_cast<int>(stripe_rows(problem, plan)), kLeastRows);
  const auto slabs = static_cast<int>(ceil_div<int64_t>(problem.k, kSlabK));
  // A copy of the scales has rows of whole chunks.
  const auto pitch =
      static_cast<int>(row_bytes(RowLayout::kPlain, problem.k / info(problem.w_format).block));
  Layout layout;
  layout.sums = kThreads * kQuadRows * kChunkBytes;
  // What each thread prefetches lands among the sums.
  layout.scales = layout.sums + std::max(rows * slabs * 4, kThreads * kChunkBytes);
  layout.scale_run_bytes = rows / 2 * pitch + kChunkBytes;
  layout.x = ceil_div(layout.scales + 2 * layout.scale_run_bytes, 128) * 128;
  layout.bytes = layout.norm_weight = layout.x + slabs * kSlabK * 2;
  if (norm != nullptr) {
    layout.norm_partials = layout.norm_weight + static_cast<int>(norm->weight_bytes());
    layout.bytes = layout.norm_partials + kNormPartialsBytes;
  }
  return layout;
}

const char* obstacle(const Problem& problem, const Device& device, const Plan& plan) {
  if (!problem.w_aligned || !problem.w_contiguous) return "the weight must be contiguous";
  if (problem.n % kQuadRows != 0) return "N must be a multiple of 4";
  if (plan.split != 1 || plan.tall) return "that kernel has neither splits nor passes";
  if (plan.stripes < 1 || plan.stripes > problem.n / kQuadRows) {
    return "there must be rows for each of the stripes";
  }
  if (stripe_rows(problem, plan) > kThreads) return "stripes have at most 512 rows";
  if (plan.prefetch_kib < 0 || plan.prefetch_kib > kMostPrefetchKib) {
    return "a block prefetches at most 64 KiB";
  }
  if (plan.lead < 0) return "lead must not be negative";
  return problem.k > device.shared_bytes ? "it needs too much shared memory" : nullptr;
}

std::string describe(const Problem& problem, const Plan& plan) {
  return "decode: mma.sync, one token a block, " + std::to_string(plan.stripes) +
         " stripes of up to " + std::to_string(stripe_rows(problem, plan)) + " rows in " +
         std::to_string(ceil_div(layout_of(problem, plan).bytes, 1024)) + " KiB";
}

std::optional<Plan> choose(const Problem& problem, const Device& device) {
  // Other cards have less memory bandwidth for each SM, or have not been measured.
  if (device.arch != 90) return std::nullopt;
  const int64_t tiles = tiles_of(problem);
  if (problem.m > (problem.grouped ? kMostRoutes : 1)) return std::nullopt;
  if (tiles > std::min<int64_t>(kMostTiles, std::max(device.sms / 8, 1))) return std::nullopt;
  const Plan plan = plan_with(problem, device.sms / tiles);
  return mxmm::obstacle(problem, device, plan) == nullptr ? std::optional(plan) : std::nullopt;
}

std::vector<Plan> every_plan(const Problem& problem, const Device& device) {
  if (typical_tokens(problem) > 32) return {};  // each token reads the weight anew
  Plan fewest = plan_with(problem, ceil_div<int64_t>(problem.n, kThreads));
  fewest.overlap = false;
  return {plan_with(problem, device.sms), plan_with(problem, 3), fewest};
}

}  // namespace mxmm::decode_row
