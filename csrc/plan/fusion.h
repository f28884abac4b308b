// The steps of a layer that a product's launches can take in passing. A plan is chosen without a
// look at them, so its sums keep their order, and a step gives the bits that a launch of its own
// would.
#pragma once

#include <optional>

#include "formats/activation.h"
#include "formats/norm.h"
#include "formats/routes.h"
#include "plan/plan.h"

namespace mxmm {

constexpr int kNormThreads = 256;
constexpr int kNormPartialsBytes = kNormThreads / 32 * sizeof(float);

// A lone token's routes need no sorting: route r is row r of x and of the output, and its blocks
// look its expert up. Those of a dead route write no output.
struct LoneRoutes {
  Routes routes;
  // The layer's first product fills these as SortedRoutes::rows. Its second gets none, and may read
  // the ids before it waits, since the first has waited for them.
  int32_t* rows = nullptr;
};

// The order in which a kernel sees the weight's rows. Paired, its rows 2i and 2i + 1 are the stored
// rows i and half + i, so that a gate and its up lie side by side with no copy of the weight.
struct RowView {
  uint32_t paired = 0;  // or 1, as a shift and as a mask
  uint32_t half = 0;

  MXMM_INLINE uint32_t stored(uint32_t row) const {
    return (row >> paired) + (row & paired) * half;
  }
};

struct Fusion {
  std::optional<Norm> norm;              // of x
  std::optional<Activation> activation;  // of the output, which has x's format and only its values
  std::optional<LoneRoutes> lone;        // in place of the offsets

  RowView order(int64_t rows) const {
    const bool pairs = activation && activation->gates == Gates::kFirst;
    return pairs ? RowView{1, static_cast<uint32_t>(rows / 2)} : RowView{};
  }
};

// Which decode kernels are built with the code for it.
constexpr bool fuses(int tokens, Format x) { return tokens <= 16 && info(x).code_bits == 16; }
constexpr bool fuses_norms(int tokens, Format x) { return tokens == 8 && fuses(tokens, x); }

// Whether the plan takes lone routes, and any activation.
bool fuses(const Problem& problem, const Plan& plan);

bool fuses_activation(const Problem& problem, const Plan& plan, const Matrix& w,
                      const Activation& activation);

// A decode block that normalises keeps all of x, so its shared memory is
// [x, in whole steps][the norm's weight][partial sums][stages without x][inbox].
struct NormedLayout {
  Stage stage;
  int weight_offset = 0;
  int partials_offset = 0;
  int ring_offset = 0;
  int bytes = 0;
};

NormedLayout normed_layout(const Problem& problem, const Plan& plan, const Norm& norm);

// Whether the plan can take this norm, and gains by it.
bool fuses_norm(const Problem& problem, const Device& device, const Plan& plan, const Norm& norm);

}  // namespace mxmm
