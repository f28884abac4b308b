// The CPU back end's unit of work, and the kernels that compute one in each instruction set.
#pragma once

#include <cstdint>

#include "plan/params.h"

namespace mxmm::cpu {

enum class Method : uint8_t {
  kDot,    // few rows: weights are decoded in registers
  kPanel,  // many rows: both operands are decoded into cache-sized panels
};

// A rectangle of the output, summed over all of K by one thread. The order of a sum depends on the
// method and the instruction set, never on the rectangle's width or place.
struct Tile {
  Method method;
  int64_t batch;
  int64_t row;     // of x
  int64_t column;  // a row of w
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

// One thread's scratch memory: about 400 KB whatever the problem, so that it stays in L2.
struct alignas(64) Workspace {
  float sums[kPanelRows * kPanelColumns];
  float x[kPanelRows * kPanelDepth];
  float w[kColumnMultiple * kPanelDepth];
};

using TileKernel = void(const LinearParams& params, const Tile& tile, Workspace& workspace);

extern TileKernel* const kPortableKernel;
#ifdef __x86_64__
extern TileKernel* const kAvx2Kernel;
extern TileKernel* const kAvx512Kernel;
#endif

}  // namespace mxmm::cpu
