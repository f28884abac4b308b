// A problem, a plan for it, and whether the plan can run. Which plan is fastest is in choose.h.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "formats/formats.h"
#include "plan/device.h"
#include "plan/geometry.h"
#include "plan/hopper_deal.h"

namespace mxmm {

// [batches, m, k] times [batches, n, k] transposed.
struct Problem {
  Format x_format = Format::kBf16;
  Format w_format = Format::kBf16;
  int64_t batches = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  bool w_aligned = true;       // code rows are whole aligned chunks
  bool scales_aligned = true;  // scale rows start at aligned chunks too, or a copy's will
  bool transposed = false;     // w is stored as [k, n]; see LinearParams
  bool w_row_scales = false;   // w's global scale differs between its stored rows
  // The op quantises x to fp8 itself, at the caller's wish. It can then lay x out for the kernel,
  // block scales may be folded into FP8, and sums may stay longer in the tensor cores.
  bool quantizes_x = false;
  bool grouped = false;    // the batches share the m tokens out; see LinearParams::offsets
  bool invariant = false;  // a token's bits must not depend on the other tokens or their number
  bool invariant_in_n = false;  // nor on n, for a product in which w may be what holds the tokens
  bool fast_accum = false;      // FP8 sums may stay in the tensor cores to their end
  bool w_contiguous = true;     // each matrix's codes and block scales lie with no gaps
};

enum class Kernel : uint8_t {
  kGeneral,
  kDecode,
  kTile,
  kTransposed,
  kFp8Tile,
  kHopper,
  kBlackwellTile,
  kBlackwellDecode,
  kFewRows,
  kDecodeRow
};
constexpr int kKernelCount = 10;
constexpr int kFewRowsTokens = 8;

// These read any strides and alignment, so nothing is copied for them.
constexpr bool reads_in_place(Kernel kernel) {
  return kernel == Kernel::kGeneral || kernel == Kernel::kFewRows;
}

constexpr bool is_blackwell(Kernel kernel) {
  return kernel == Kernel::kBlackwellTile || kernel == Kernel::kBlackwellDecode;
}

struct Plan {
  Kernel kernel = Kernel::kGeneral;
  int tokens = 0;  // per block
  int stages = 0;
  bool overlap = true;  // may start before the stream's previous kernel ends
  // The decode kernels only; see decode.cuh and decode_row.cu.
  int split = 1;  // blocks that share a stripe
  int stripes = 0;
  int prefetch_kib = 0;  // of codes, per block, while waiting for the previous kernel
  int lead = 0;          // steps before its end at which a block lets the next kernel start
  // The Hopper kernel only, whose `stages` are those of the weights.
  int x_stages = 0;
  hopper::Deal deal;
  bool tall = false;        // the decode kernel's passes
  bool reorders_x = false;  // the Hopper kernel's operand

  constexpr int pass_rows() const { return decode::pass_rows(tokens, tall); }
};

// kHolds for formats known at run time.
constexpr bool holds(Format wide, Format packed) {
  return visit(packed, [wide](auto format) {
    return wide == Format::kBf16 ? kHolds<BF16, decltype(format)> : kHolds<F16, decltype(format)>;
  });
}

// Which portable kernels are built: for blocks of how many tokens, with x and w in which formats.
constexpr bool has_kernel(Kernel kernel, int tokens, Format x, Format w) {
  if (kernel == Kernel::kGeneral) return tokens == 16 || tokens == 64;
  if (kernel == Kernel::kFewRows) return tokens == kFewRowsTokens && info(w).dense() && x == w;
  if (kernel == Kernel::kDecodeRow) {
    const bool is_wide = x == Format::kBf16 || x == Format::kFp16;
    return tokens == 1 && is_wide && info(w).code_bits == 4 && holds(x, w);
  }
  const bool few = kernel == Kernel::kDecode && (tokens == 8 || tokens == 16);
  const auto plain_fp8 = [](Format f) { return info(f).code_bits == 8 && info(f).scale_bits == 0; };
  if (kernel == Kernel::kFp8Tile) {
    const auto suits = [&](Format f) { return plain_fp8(f) || f == Format::kFp8Group; };
    return (tokens == 64 || tokens == 128) && suits(x) && (suits(w) || w == Format::kFp8Block);
  }
  if (plain_fp8(x)) return few && plain_fp8(w);
  if (info(x).code_bits != 16 || (info(w).dense() && w != x)) return false;
  if (kernel == Kernel::kTransposed) {
    return tokens == transposed::kTokens && (x == Format::kBf16 || holds(x, w));
  }
  // Scales that multiply sums take registers that the larger tiles don't have.
  if (kernel == Kernel::kDecode) {
    return few || (tokens == 32 && (info(w).code_bits != 6 || holds(x, w)));
  }
  return tokens == 64 || ((tokens == 128 || tokens == tile::kLargeTokens) && holds(x, w));
}

// Decoding sets the pace only for 4-bit weights, so only they get tall passes.
constexpr bool has_tall_passes(int tokens, Format x, Format w) {
  return tokens <= 16 && x == Format::kBf16 && info(w).code_bits == 4;
}

// The tokens of a batch, and the token tiles of all batches. With groups these are what routing at
// random would give: the tokens of a group that has any, and the expected number of tiles.
int64_t typical_tokens(const Problem& problem);
int64_t token_tiles(const Problem& problem, int tile_tokens);

// The format in which the plan's kernel reads x. Where it isn't x's own, x is first expanded into a
// workspace, exactly and without its global scale.
Format x_format_of(const Problem& problem, const Plan& plan);

// 2 where fp16 activations are split into bf16 planes, else 1. The kernel then runs through K once
// for each plane, with the same weights. A batch's second plane follows the rows of its first.
int x_planes(const Problem& problem, const Plan& plan);

// Whether w's row scales, which lie along a transposed sum, are multiplied into x beforehand.
bool scales_x(const Problem& problem, const Plan& plan);

// Whether the plan's kernel folds w's block scales into FP8.
bool folds(const Problem& problem, const Plan& plan);

// How the plan's kernel wants the rows of an x that the op quantises.
RowLayout x_layout_of(const Problem& problem, const Plan& plan);

// Whether the plan's kernel writes packed outputs itself. The others write fp32, to be quantised.
bool packs_outputs(const Plan& plan);

// The fewest stages that the plan's kernel takes.
int min_stages_of(const Plan& plan);

Stage stage_of(const Problem& problem, const Plan& plan);
int shared_bytes_of(const Problem& problem, const Plan& plan);

// Why the plan cannot run, or null if it can.
const char* obstacle(const Problem& problem, const Device& device, const Plan& plan);

std::string describe(const Problem& problem, const Plan& plan);

// Plans cross the op boundary as 16 integers, in the order of the struct. The last is `tall` or
// `reorders_x`, whichever the kernel has.
std::vector<int64_t> to_integers(const Plan& plan);
Plan plan_from_integers(const std::vector<int64_t>& integers);

}  // namespace mxmm
