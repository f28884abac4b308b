// Plans and shared memory of the kernel for a lone row of x; see kernels/decode_row.
#pragma once

#include <optional>
#include <string>

#include "formats/norm.h"
#include "plan/plan.h"

namespace mxmm::decode_row {

constexpr int kThreads = 512;
constexpr int kQuadRows = 4;    // that a lane multiplies at a time
constexpr int kSlabK = 128;     // what four lanes take of each
constexpr int kLeastRows = 32;  // for which there is room, so that any packed output has a block
constexpr int kMostPrefetchKib = 64;

// Offsets in [a piece of each row for each thread][sums][scales][x][the norm's weight][its sums].
struct Layout {
  int sums = 0;
  int scales = 0;
  int scale_run_bytes = 0;  // gates and ups each have a run
  int x = 0;
  int norm_weight = 0;
  int norm_partials = 0;
  int bytes = 0;
};

// Of the longest stripe.
int64_t stripe_rows(const Problem& problem, const Plan& plan);

// For a plan whose stripes and K are within bounds.
Layout layout_of(const Problem& problem, const Plan& plan, const Norm* norm = nullptr);

const char* obstacle(const Problem& problem, const Device& device, const Plan& plan);
std::string describe(const Problem& problem, const Plan& plan);

// The plan, where it beats the decode kernel's.
std::optional<Plan> choose(const Problem& problem, const Device& device);

// Some of them may not be able to run.
std::vector<Plan> every_plan(const Problem& problem, const Device& device);

}  // namespace mxmm::decode_row
