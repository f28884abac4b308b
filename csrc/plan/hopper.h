// Plans for the Hopper kernel: which instances exist, and whether a plan can run.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "plan/plan.h"

namespace mxmm::hopper {

struct Tile {
  int tokens, rows;
};

// Four consumer warpgroups hide each other's stalls better than two, but only have registers for
// few tokens.
constexpr std::array<Tile, 9> kTiles{{{32, 128},
                                      {32, 256},
                                      {64, 128},
                                      {64, 256},
                                      {96, 128},
                                      {128, 128},
                                      {160, 128},
                                      {192, 128},
                                      {256, 128}}};
constexpr int kMaxCluster = 8;

// Whether the kernel reads x in this format. Only x that the op quantised may meet folded MXFP4.
constexpr bool takes(Format x, Format w, bool transposed, bool quantizes_x) {
  if (info(x).code_bits == 8) {
    if (transposed || (x != Format::kFp8 && x != Format::kFp8Group)) return false;
    if (w == Format::kMxfp4) return x == Format::kFp8 && quantizes_x;
    return w == Format::kFp8 || info(w).scale_bits == 32;
  }
  if (info(x).code_bits != 16) return false;
  if (info(w).dense()) return x == w;
  return x == Format::kBf16 || holds(x, w) || (info(w).scale_bits == 32 && !transposed);
}

constexpr Shape shape_of(Format x, Format w, bool transposed, Tile tile) {
  const bool swapped = x == Format::kFp8Group && w == Format::kFp8Block && tile.tokens == 256;
  return {info(swapped ? w : x), info(swapped ? x : w), transposed, tile.tokens, tile.rows};
}

// Which tiles are built for formats that the kernel takes. The common pairs get the finest steps.
constexpr bool has_tile(Format x, Format w, bool transposed, Tile tile) {
  const Shape shape = shape_of(x, w, transposed, tile);
  const bool is_power_of_two = (tile.tokens & (tile.tokens - 1)) == 0;
  if (shape.swapped()) return true;
  if (transposed) return tile.rows == 128 && tile.tokens % 64 == 0;
  if (info(w).dense() || w == Format::kFp8E5m2) return tile.rows == 128 && is_power_of_two;
  if (!shape.promotes()) return true;
  // Scales for every token take the registers of a wider tile.
  if (shape.x.scale_bits > 0) return tile.rows == 128 && is_power_of_two && tile.tokens <= 128;
  return tile.rows == 128 && tile.tokens != 160;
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
