// The CPU back end's unit of work, and the kernels that compute one in each instruction set.
#pragma once

#include <algorithm>
#include <cstdint>

#include "plan/params.h"

namespace mxmm::cpu {

enum class Method : uint8_t {
  kDot,     // few rows: weights are decoded in registers
  kPanel,   // many rows: both operands are decoded into cache-sized panels
  kAcross,  // the transposed product: as kPanel, with w's rows decoded as they lie
};

// A rectangle of the output, summed over all of K by one thread. The order of a sum depends on the
// method and the instruction set, never on the rectangle's width or place.
struct Tile {
  Method method;
  int64_t batch;
  int64_t row;     // of x
  int64_t column;  // a row of w, or a column in the transposed product
  int rows;
  int columns;
};

constexpr int kDotRows = 4;
constexpr int kDotColumns = 512;
constexpr int kPanelRows = 192;
constexpr int kPanelColumns = 192;
constexpr int kPanelDepth = 256;
// Whole micro-tiles in every instruction set.
constexpr int kRowMultiple = 16;
constexpr int kColumnMultiple = 48;

constexpr int kAcrossRows = 96;
constexpr int kAcrossColumns = 384;
constexpr int kAcrossDepth = 64;
constexpr int kAcrossMultiple = 128;  // whole blocks, and whole vectors of codes
// An odd number of cache lines, so that a column of decoded rows spreads over all of L1's sets.
constexpr int kAcrossPitch = kAcrossColumns + 16;
static_assert(kAcrossColumns % kAcrossMultiple == 0 && kAcrossColumns % kColumnMultiple == 0);

// One thread's scratch memory: about 440 KB whatever the problem, so that it stays in L2.
struct alignas(64) Workspace {
  float sums[std::max(kPanelRows * kPanelColumns, kAcrossRows* kAcrossColumns)];
  float x[kPanelRows * kPanelDepth];
  float w[std::max(kColumnMultiple * kPanelDepth, kAcrossDepth* kAcrossPitch)];
};

using TileKernel = void(const LinearParams& params, const Tile& tile, Workspace& workspace);

extern TileKernel* const kPortableKernel;
#ifdef __x86_64__
extern TileKernel* const kAvx2Kernel;
extern TileKernel* const kAvx512Kernel;
#endif

}  // namespace mxmm::cpu
