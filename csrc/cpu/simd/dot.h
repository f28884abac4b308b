// Few rows: each vector of weight codes is decoded in registers and multiplied at once.
//
// K is cut into chunks whose share of x fits L1. That share is decoded once, in the order in which
// `unpack` yields the weights, and all the tile's weight rows then stream past it.
#pragma once

#include "cpu/simd/unpack.h"

namespace mxmm::cpu {

// Decodes part of a row of x, to face weights that have `Parts` codes in a word. Zeros follow, up
// to a whole step.
template <typename Simd, int Parts>
void arrange(const Matrix& x, int64_t batch, int64_t row, int64_t k, int depth, float* arranged) {
  constexpr int kStep = Simd::kLanes * Parts;
  constexpr int kPiece = 512;
  for (int done = 0; done < depth; done += kPiece) {
    const int count = std::min(kPiece, depth - done);
    float values[kPiece];
    visit(x.format, [&](auto format) {
      decode_row<Simd, decltype(format)>(x, batch, row, k + done, count, values);
    });
    std::fill(values + count, values + ceil_div(count, kStep) * kStep, 0.0F);
    for (int step = 0; step < count; step += kStep) {
      for (int lane = 0; lane < Simd::kLanes; ++lane) {
        for (int part = 0; part < Parts; ++part) {
          arranged[done + step + part * Simd::kLanes + lane] = values[step + lane * Parts + part];
        }
      }
    }
  }
}

template <typename Simd, typename F, int Rows>
class DotKernel {
 public:
  // Adds to workspace.sums, whose rows are `stride` apart. Gives up if x is too large.
  static bool run(const LinearParams& params, const Tile& tile, Workspace& workspace, int stride) {
    const Matrix& w = params.w;
    for (int64_t k = 0; k < w.columns; k += kChunk) {
      const auto depth = static_cast<int>(std::min<int64_t>(kChunk, w.columns - k));
      for (int m = 0; m < Rows; ++m) {
        float* x = workspace.x + m * kChunk;
        arrange<Simd, kParts<Element>>(params.x, tile.batch, tile.row + m, k, depth, x);
        if (F::kHasScales && too_large(x, ceil_div(depth, kStep) * kStep)) return false;
      }
      for (int n = 0; n < tile.columns; ++n) {
        add_row(w, tile.batch, tile.column + n, k, depth, workspace.x, workspace.sums + n, stride);
      }
    }
    return true;
  }

 private:
  using Floats = typename Simd::Floats;
  using Element = typename F::Element;
  static constexpr int kLanes = Simd::kLanes;
  static constexpr int kVectorBytes = kStepBytes<Simd, Element>;
  static constexpr int kStep = kLanes * kParts<Element>;  // codes in a vector
  static constexpr int kChunk = Rows == 1 ? 4096 : Rows == 2 ? 2048 : 1024;
  static constexpr int kMaxScales = kChunk / F::kBlock;
  static constexpr int kRowsAhead = 2;

  // A block's products are summed before they are scaled, which must not overflow on the way.
  static bool too_large(const float* x, int count) {
    int found = 0;
    for (int i = 0; i < count; ++i) found |= std::fabs(x[i]) > 0x1p100F;
    return found;
  }

  static MXMM_INLINE void add_row(const Matrix& w, int64_t batch, int64_t row, int64_t k, int depth,
                                  const float* x, float* sums, int stride) {
    alignas(64) float scales[F::kHasScales ? kMaxScales + kLanes : 1];
    if constexpr (F::kHasScales) {
      decode_scales<Simd, F, kChunk, kRowsAhead>(w, batch, row, k, depth, scales);
    }
    alignas(64) uint8_t buffer[kChunk * Element::kBits / 8];
    const uint8_t* codes = contiguous<Simd, Element>(w.codes.row(batch, row), w.codes.column_stride,
                                                     k, depth, kVectorBytes, buffer);
    // The hardware's prefetcher cannot follow the jump from a chunk to the next row's.
    const uint8_t* ahead =
        w.codes.row(batch, std::min(row + kRowsAhead, w.rows - 1)) + k * Element::kBits / 8;

    Floats totals[Rows] = {};
    const size_t steps = ceil_div(depth, kStep);
    for (size_t step = 0; step < steps; ++step) {
      __builtin_prefetch(ahead + step * kVectorBytes);
      Floats parts[kParts<Element>];
      unpack<Simd, Element>(load_codes<Simd, Element>(codes + step * kVectorBytes), parts);
      for (int m = 0; m < Rows; ++m) {
        const Floats sum = products(parts, x + m * kChunk + step * kStep);
        if constexpr (F::kHasScales) {
          totals[m] = Simd::fma(sum, step_scales<Simd, F>(scales, step), totals[m]);
        } else {
          totals[m] += sum;
        }
      }
    }
    for (int m = 0; m < Rows; ++m) sums[m * stride] += Simd::sum(totals[m]);
  }

  static MXMM_INLINE Floats products(const Floats (&parts)[kParts<Element>], const float* x) {
    // One row's eight dependent steps would leave the multipliers idle.
    constexpr int kChains = Rows == 1 && kParts<Element> == 8 ? 2 : 1;
    Floats sums[kChains];
    for (int i = 0; i < kParts<Element>; ++i) {
      const Floats values = load_floats<Simd>(x + i * kLanes);
      Floats& sum = sums[i % kChains];
      sum = i < kChains ? parts[i] * values : Simd::fma(parts[i], values, sum);
    }
    return kChains == 2 ? sums[0] + sums[kChains - 1] : sums[0];
  }
};

template <typename Simd, typename F, int Rows = kDotRows>
bool dot_sums(const LinearParams& params, const Tile& tile, Workspace& workspace, int stride) {
  if constexpr (Rows > 1) {
    if (tile.rows < Rows) return dot_sums<Simd, F, Rows - 1>(params, tile, workspace, stride);
  }
  return DotKernel<Simd, F, Rows>::run(params, tile, workspace, stride);
}

}  // namespace mxmm::cpu
