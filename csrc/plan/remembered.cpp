#include "plan/remembered.h"

#include <map>
#include <tuple>

#include "plan/choose.h"

namespace mxmm {
namespace {

constexpr size_t kMostRemembered = 1024;

// A field that is added to either struct breaks these bindings. It belongs in the key too.
auto key_of(const Problem& problem, const Device& device) {
  const auto& [x, w, batches, m, n, k, w_aligned, scales_aligned, transposed, w_row_scales,
               quantizes_x, grouped, invariant, invariant_in_n, fast_accum, w_contiguous] = problem;
  const auto& [arch, sms, shared_bytes, shared_bytes_per_sm, has_wgmma, block_scaled_mma, idle_sms,
               largest_cluster] = device;
  return std::make_tuple(m, n, k, x, w, batches, w_aligned, scales_aligned, transposed,
                         w_row_scales, quantizes_x, grouped, invariant, invariant_in_n, fast_accum,
                         w_contiguous, arch, sms, shared_bytes, shared_bytes_per_sm, has_wgmma,
                         block_scaled_mma, idle_sms, largest_cluster);
}

}  // namespace

Plan choose_or_recall(const Problem& problem, const Device& device) {
  const auto key = key_of(problem, device);
  thread_local std::map<decltype(key_of(problem, device)), Plan> plans;
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == kMostRemembered) plans.clear();
  return plans.emplace(key, choose(problem, device)).first->second;
}

}  // namespace mxmm
