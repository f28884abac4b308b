// Many rows: both operands are decoded a slice of K at a time, and multiplied in register tiles.
//
// A panel is kLanes rows by kPanelDepth, with one vector for each k. Three panels of w stay in L1
// while the tile's panels of x pass by from L2.
#pragma once

#include "cpu/simd/unpack.h"

namespace mxmm::cpu {

constexpr int kMicroPanels = 3;

// Decodes the rows from `row` on, at [k, k + depth). Lanes past the matrix repeat its last row.
// Words are transposed while still packed, which moves up to eight codes at a time.
template <typename Simd, typename F>
void decode_panel(const Matrix& matrix, int64_t batch, int64_t row, int64_t k, int depth,
                  float* panel) {
  using Floats = typename Simd::Floats;
  using Element = typename F::Element;
  using Scale = typename F::Scale;
  constexpr int kLanes = Simd::kLanes;
  constexpr int kMaxWords = kPanelDepth / kParts<Element>;
  constexpr int kWordsPerBlock = F::kHasScales ? F::kBlock / kParts<Element> : kMaxWords;
  const int word_count = ceil_div(depth, kParts<Element>);
  const int block_count = ceil_div(word_count, kWordsPerBlock);

  alignas(64) uint32_t words[kMaxWords][kLanes];
  alignas(64) uint32_t scales[kMaxWords / kWordsPerBlock][kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    const int64_t lane_row = std::min(row + lane, matrix.rows - 1);
    uint8_t buffer[4 * kMaxWords];
    const uint8_t* stored = matrix.codes.row(batch, lane_row);
    const uint8_t* codes =
        row_words<Simd, Element, kMaxWords>(stored, matrix.codes.column_stride, k, depth, buffer);
    const uint8_t* next = stored + (k + kPanelDepth) * Element::kBits / 8;
    for (int i = 0; i < kPanelDepth * Element::kBits / 8; i += 64)
      __builtin_prefetch(next + i, 0, 2);
#pragma GCC unroll 8
    for (int i = 0; i < word_count; ++i) memcpy(&words[i][lane], codes + 4 * i, 4);
    if constexpr (F::kHasScales) {
      const int64_t stride = matrix.scales.column_stride;
      const uint8_t* source =
          matrix.scales.row(batch, lane_row / F::kBlockRows) + k / F::kBlock * stride;
#pragma GCC unroll 4
      for (int i = 0; i < block_count; ++i) {
        scales[i][lane] = *reinterpret_cast<const Storage<Scale::kBits>*>(source + i * stride);
      }
    }
  }

  for (int block = 0; block < block_count; ++block) {
    Floats scale{};
    if constexpr (F::kHasScales)
      scale = unpack_scales<Simd, Scale>(load_words<Simd>(scales[block]));
    const int end = std::min(word_count, (block + 1) * kWordsPerBlock);
    for (int i = block * kWordsPerBlock; i < end; ++i) {
      Floats parts[kParts<Element>];
      unpack<Simd, Element>(load_words<Simd>(words[i]), parts);
      for (const Floats& part : parts) {
        store_floats<Simd>(panel, F::kHasScales ? part * scale : part);
        panel += kLanes;
      }
    }
  }
}

template <typename Simd>
void decode_panels(const Matrix& matrix, int64_t batch, int64_t row, int rows, int64_t k, int depth,
                   float* panels) {
  visit(matrix.format, [&](auto format) {
    for (int i = 0; i < rows; i += Simd::kLanes) {
      decode_panel<Simd, decltype(format)>(matrix, batch, row + i, k, depth,
                                           panels + i * kPanelDepth);
    }
  });
}

// Adds the product of kMicroRows lanes of a panel of x and kMicroPanels panels of w. In w, StepK
// floats lie from one k to the next and StepPanel from one panel to the next.
template <typename Simd, int StepK, int StepPanel>
void multiply_panels(const float* x, const float* w, int depth, float* sums, int stride) {
  using Floats = typename Simd::Floats;
  constexpr int kLanes = Simd::kLanes;
  Floats totals[Simd::kMicroRows][kMicroPanels] = {};
#pragma GCC unroll 2
  for (int k = 0; k < depth; ++k, x += kLanes, w += StepK) {
    Floats weights[kMicroPanels];
    for (int n = 0; n < kMicroPanels; ++n) {
      weights[n] = load_floats<Simd>(w + n * StepPanel);
    }
    for (int m = 0; m < Simd::kMicroRows; ++m) {
      const Floats value = Simd::template repeat<kLanes>(x + m);
      for (int n = 0; n < kMicroPanels; ++n) {
        totals[m][n] = Simd::fma(value, weights[n], totals[m][n]);
      }
    }
  }
#pragma GCC unroll 8
  for (int m = 0; m < Simd::kMicroRows; ++m) {
    for (int n = 0; n < kMicroPanels; ++n) {
      float* target = sums + m * stride + n * kLanes;
      store_floats<Simd>(target, load_floats<Simd>(target) + totals[m][n]);
    }
  }
}

// The same for `rows` rows of the panels of x.
template <typename Simd, int StepK, int StepPanel>
void multiply_rows(const float* x, int rows, const float* w, int depth, float* sums, int stride) {
  constexpr int kLanes = Simd::kLanes;
  for (int m = 0; m < rows; m += Simd::kMicroRows) {
    multiply_panels<Simd, StepK, StepPanel>(x + m / kLanes * kLanes * kPanelDepth + m % kLanes, w,
                                            depth, sums + m * stride, stride);
  }
}

// Adds to workspace.sums, whose rows are `stride` apart, in whole register tiles.
template <typename Simd>
void panel_sums(const LinearParams& params, const Tile& tile, Workspace& workspace, int stride) {
  constexpr int kLanes = Simd::kLanes;
  constexpr int kMicroColumns = kMicroPanels * kLanes;
  static_assert(kColumnMultiple % kMicroColumns == 0 && kRowMultiple % kLanes == 0);
  for (int64_t k = 0; k < params.w.columns; k += kPanelDepth) {
    const auto depth = static_cast<int>(std::min<int64_t>(kPanelDepth, params.w.columns - k));
    decode_panels<Simd>(params.x, tile.batch, tile.row, tile.rows, k, depth, workspace.x);
    for (int n = 0; n < tile.columns; n += kMicroColumns) {
      decode_panels<Simd>(params.w, tile.batch, tile.column + n, kMicroColumns, k, depth,
                          workspace.w);
      multiply_rows<Simd, kLanes, kLanes * kPanelDepth>(workspace.x, tile.rows, workspace.w, depth,
                                                        workspace.sums + n, stride);
    }
  }
}

}  // namespace mxmm::cpu
