// The transposed product, whose sum runs down w's stored rows and so across its blocks.
//
// A vector of codes then holds neighbouring outputs, and needs no transposing. `unpack` deals them
// out to its parts, so the sums are kept in that order too, and sorted once at the end:
//
//   columns of a step   0 1 2 3 4 5 6 7 ...        (8-bit codes, which make four parts)
//   decoded, and sums   0 4 ... | 1 5 ... | 2 6 ... | 3 7 ...
#pragma once

#include "cpu/simd/panel.h"

namespace mxmm::cpu {

template <typename Simd, typename F>
class AcrossKernel {
 public:
  // Adds to workspace.sums, whose rows are `stride` apart, in whole register tiles.
  static void run(const LinearParams& params, const Tile& tile, Workspace& workspace, int stride) {
    const int width = ceil_div(tile.columns, kStep) * kStep;
    for (int i = 0; i < kAcrossDepth; ++i) {
      std::fill(workspace.w + i * kAcrossPitch + width, workspace.w + i * kAcrossPitch + stride, 0);
    }
    for (int64_t k = 0; k < params.k(); k += kPanelDepth) {
      const auto depth = static_cast<int>(std::min<int64_t>(kPanelDepth, params.k() - k));
      decode_panels<Simd>(params.x, tile.batch, tile.row, tile.rows, k, depth, workspace.x);
      for (int done = 0; done < depth; done += kAcrossDepth) {
        const int count = std::min(kAcrossDepth, depth - done);
        for (int i = 0; i < count; ++i) {
          decode(params.w, tile, k + done + i, workspace.w + i * kAcrossPitch);
        }
        for (int n = 0; n < width; n += kMicroPanels * kLanes) {
          multiply_rows<Simd, kAcrossPitch, kLanes>(workspace.x + done * kLanes, tile.rows,
                                                    workspace.w + n, count, workspace.sums + n,
                                                    stride);
        }
      }
    }
    for (int m = 0; m < tile.rows; ++m) {
      for (int n = 0; n < width; n += kStep) sort_step(workspace.sums + m * stride + n);
    }
  }

 private:
  using Floats = typename Simd::Floats;
  using Element = typename F::Element;
  static constexpr int kLanes = Simd::kLanes;
  static constexpr int kVectorBytes = kStepBytes<Simd, Element>;
  static constexpr int kStep = kLanes * kParts<Element>;  // codes in a vector
  static constexpr int kRowsAhead = 8;
  static_assert(kAcrossMultiple % kStep == 0 && kAcrossMultiple % F::kBlock == 0);

  // The tile's part of one stored row. A global scale that differs between rows cannot wait for the
  // end of the sum, so it goes in here.
  static MXMM_INLINE void decode(const Matrix& w, const Tile& tile, int64_t row, float* values) {
    alignas(64) float scales[F::kHasScales ? kAcrossColumns / F::kBlock + kLanes : 1];
    if constexpr (F::kHasScales) {
      decode_scales<Simd, F, kAcrossColumns, kRowsAhead>(w, tile.batch, row, tile.column,
                                                         tile.columns, scales);
    }
    alignas(64) uint8_t buffer[kAcrossColumns * Element::kBits / 8];
    const uint8_t* codes =
        contiguous<Simd, Element>(w.codes.row(tile.batch, row), w.codes.column_stride, tile.column,
                                  tile.columns, kVectorBytes, buffer);
    const uint8_t* ahead = w.codes.row(tile.batch, std::min(row + kRowsAhead, w.rows - 1)) +
                           tile.column * Element::kBits / 8;
    const float global = w.has_row_scales() ? w.global(tile.batch, row) : 1.0F;

    const size_t steps = ceil_div(tile.columns, kStep);
    for (size_t step = 0; step < steps; ++step) {
      __builtin_prefetch(ahead + step * kVectorBytes);
      Floats parts[kParts<Element>];
      unpack<Simd, Element>(load_codes<Simd, Element>(codes + step * kVectorBytes), parts);
      if constexpr (F::kHasScales) {
        const Floats scale = step_scales<Simd, F>(scales, step);
        for (Floats& part : parts) part *= scale;
      }
      for (const Floats& part : parts) {
        store_floats<Simd>(values, part * global);
        values += kLanes;
      }
    }
  }

  static void sort_step(float* sums) {
    float dealt[kStep];
    std::copy_n(sums, kStep, dealt);
    for (int i = 0; i < kStep; ++i) {
      sums[i] = dealt[i % kParts<Element> * kLanes + i / kParts<Element>];
    }
  }
};

}  // namespace mxmm::cpu
