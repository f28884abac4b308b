// Plans for the Hopper kernel: which instances exist, and whether a plan can run.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "plan/plan.h"

namespace mxmm::hopper {

constexpr std::array<int, 9> kTileTokens{32, 64, 96, 128, 144, 160, 192, 224, 256};
constexpr int kMaxCluster = 8;

// Whether the kernel reads x in this format. Only x that the op quantised may meet folded MXFP4.
constexpr bool takes(Format x, Format w, bool transposed, bool quantizes_x) {
  if (info(x).code_bits == 8) {
    if (transposed) return false;
    if (x == Format::kFp8E5m2) return w == Format::kFp8;
    if (x != Format::kFp8 && x != Format::kFp8Group) return false;
    if (w == Format::kMxfp4) return x == Format::kFp8 && quantizes_x;
    return info(w).code_bits == 8 && info(w).scale_bits != 8;
  }
  if (info(x).code_bits != 16) return false;
  if (info(w).dense()) return x == w;
  return x == Format::kBf16 || holds(x, w) || (info(w).scale_bits == 32 && !transposed);
}

constexpr Shape shape_of(Format x, Format w, bool transposed, int tokens) {
  const bool swapped = x == Format::kFp8Group && w == Format::kFp8Block && tokens == 256;
  return {info(swapped ? w : x), info(swapped ? x : w), transposed, tokens};
}

// Which tiles are built for formats that the kernel takes. The common pairs get the finest steps.
constexpr bool has_tile(Format x, Format w, bool transposed, int tokens) {
  const Shape shape = shape_of(x, w, transposed, tokens);
  const bool is_power_of_two = (tokens & (tokens - 1)) == 0;
  if (shape.swapped()) return true;
  if (transposed) return tokens % 64 == 0;
  // Scales for every token take the registers of a wider tile.
  if (shape.x.scale_bits > 0) return is_power_of_two && tokens <= 128;
  if (info(w).dense() || w == Format::kFp8E5m2 || x == Format::kFp8E5m2) return is_power_of_two;
  if (info(w).code_bits == 6 || w == Format::kMxfp8E5m2) return is_power_of_two || tokens == 192;
  if (!shape.promotes()) return true;
  return (tokens <= 128 || tokens % 64 == 0);
}

Shape shape_of(const Problem& problem, const Plan& plan);
Layout layout_of(const Problem& problem, const Plan& plan);

// What the workers share out: tiles, and weight stages in each.
int64_t tiles_of(const Problem& problem, const Shape& shape, int pair);
int64_t steps_of(const Problem& problem, const Shape& shape, int planes);

// The workspace for partial sums.
int64_t partial_sums_bytes(const Problem& problem, const Plan& plan);

const char* obstacle(const Problem& problem, const Device& device, const Plan& plan);
std::string describe(const Problem& problem, const Plan& plan);

}  // namespace mxmm::hopper
