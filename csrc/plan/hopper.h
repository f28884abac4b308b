// Plans for the Hopper kernel: which instances exist, and whether a plan can run.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "plan/hopper_geometry.h"
#include "plan/plan.h"

namespace mxmm::hopper {

constexpr std::array<int, 19> kTileTokens{32,  48,  64,  96,  128, 144, 160, 168, 176, 184,
                                          192, 200, 208, 216, 224, 232, 240, 248, 256};

// Whether the kernel reads x in this format. Only x that the op quantised may meet byte
// scales, which are then folded.
constexpr bool takes(Format x, Format w, bool transposed, bool quantizes_x) {
  if (info(x).code_bits == 8) {
    if (transposed) return false;
    if (x == Format::kFp8E5m2) return w == Format::kFp8;
    if (x != Format::kFp8 && x != Format::kFp8Group) return false;
    if (info(w).scale_bits == 8) return x == Format::kFp8 && quantizes_x;
    return info(w).code_bits == 8;
  }
  if (info(x).code_bits != 16) return false;
  if (info(w).dense()) return x == w;
  return x == Format::kBf16 || holds(x, w) || (info(w).scale_bits == 32 && !transposed);
}

constexpr Shape shape_of(Format x, Format w, bool transposed, int tokens, bool reordered) {
  const bool swapped = x == Format::kFp8Group && w == Format::kFp8Block && tokens == kWideTokens;
  return {info(swapped ? w : x), info(swapped ? x : w), transposed, tokens, reordered};
}

// Which tiles are built for formats that the kernel takes. The common pairs get the finest steps.
constexpr bool has_tile(Format x, Format w, bool transposed, int tokens, bool reordered) {
  const Shape shape = shape_of(x, w, transposed, tokens, reordered);
  const bool is_power_of_two = (tokens & (tokens - 1)) == 0;
  const bool is_narrow = x == Format::kBf16 && !transposed && info(w).code_bits < 8;
  const bool is_fp4 = is_narrow && info(w).code_bits == 4;
  const bool is_rare = w == Format::kFp8E5m2 || w == Format::kMxfp8E5m2 || x == Format::kFp8E5m2;
  // Wider tiles hide the decoding of FP4, so a copy of x would gain them nothing.
  if (reordered) return is_fp4 ? tokens <= 160 : is_narrow && is_power_of_two;
  if (shape.swapped()) return true;
  if (is_rare && (transposed ? tokens == 128 : tokens < 64 && info(x).code_bits == 8)) return false;
  // Scales for every token take the registers of a wider tile.
  if (shape.x.scale_bits > 0) return is_power_of_two && tokens <= kMostNarrowTokens;
  if (shape.is_wide()) {
    // The carry in bf16 would turn an infinite sum into NaN.
    if (shape.folds() && is_rare) return false;
    if (is_rare) return tokens % 64 == 0;
    if (x == Format::kFp16 || shape.promotes() || info(w).code_bits == 6 || transposed ||
        info(w).dense()) {
      return tokens % 32 == 0;
    }
    return !shape.folds() || tokens % 16 == 0;
  }
  if (transposed || shape.folds()) return tokens % 64 == 0;
  // FP6 is faster with x reordered, so this serves only where that is ruled out.
  if (is_narrow && !is_fp4) return tokens == 64;
  return is_power_of_two || (tokens == 96 && !is_rare && info(w).code_bits != 6);
}

Shape shape_of(const Problem& problem, const Plan& plan);
Layout layout_of(const Problem& problem, const Plan& plan);

// Whether FP8 sums stay in the tensor cores to their end.
bool keeps_sums(const Problem& problem, const Plan& plan);

// What the workers share out: tiles, and weight stages in each.
int64_t tiles_of(const Problem& problem, const Shape& shape, int pair);
int64_t steps_of(const Problem& problem, const Shape& shape, int planes);

// The workspace holds partial sums, and then x if that is reordered, or the largest scale of each
// weight row if scales are folded.
int64_t partial_sums_bytes(const Problem& problem, const Plan& plan);
double reordered_bytes(const Problem& problem, const Plan& plan);
int64_t workspace_bytes(const Problem& problem, const Plan& plan);

const char* obstacle(const Problem& problem, const Device& device, const Plan& plan);
std::string describe(const Problem& problem, const Plan& plan);

}  // namespace mxmm::hopper
