// One tile from start to end: fp32 sums by any method, then scales, bias, c and rounding.
#pragma once

#include "cpu/simd/across.h"
#include "cpu/simd/dot.h"
#include "cpu/simd/panel.h"

namespace mxmm::cpu {

// The tile's columns of one row of the bias or of c.
template <typename Simd>
void read_addend(const Matrix& matrix, int64_t batch, int64_t row, const Tile& tile,
                 float* values) {
  visit(matrix.format, [&](auto format) {
    using F = decltype(format);
    if constexpr (F::kDense)
      decode_row<Simd, F>(matrix, batch, row, tile.column, tile.columns, values);
  });
}

template <typename Simd, typename Out>
void write_tile(const LinearParams& params, const Tile& tile, const float* sums, int stride) {
  const int columns = tile.columns;
  float w_scales[kDotColumns];
  float bias[kDotColumns];
  static_assert(std::max(kPanelColumns, kAcrossColumns) <= kDotColumns);
  const bool in_the_sums = params.transposed && params.w.has_row_scales();
  for (int n = 0; n < columns; ++n) {
    w_scales[n] = in_the_sums ? 1.0F : params.w.global(tile.batch, tile.column + n);
  }
  if (params.bias.codes.data) {
    read_addend<Simd>(params.bias, 0, 0, tile, bias);
  } else {
    std::fill_n(bias, columns, 0.0F);
  }
  for (int m = 0; m < tile.rows; ++m, sums += stride) {
    const float x_scale = params.x.global(tile.batch, tile.row + m) * params.alpha;
    auto* out =
        reinterpret_cast<Storage<Out::kBits>*>(params.out.codes.row(tile.batch, tile.row + m)) +
        tile.column;
    const auto value = [&](int n) { return sums[n] * w_scales[n] * x_scale + bias[n]; };
    if (params.c.codes.data) {
      float c[kDotColumns];
      read_addend<Simd>(params.c, tile.batch, tile.row + m, tile, c);
      const float beta = params.beta;
      for (int n = 0; n < columns; ++n) out[n] = Out::encode(beta * c[n] + value(n));
    } else {
      for (int n = 0; n < columns; ++n) out[n] = Out::encode(value(n));
    }
  }
}

template <typename Simd>
void compute_tile(const LinearParams& params, const Tile& tile, Workspace& workspace) {
  const bool across = tile.method == Method::kAcross;
  const int width =
      across ? ceil_div(tile.columns, kAcrossMultiple) * kAcrossMultiple : tile.columns;
  const int stride = ceil_div(width, kColumnMultiple) * kColumnMultiple;
  const int sum_count = ceil_div(tile.rows, Simd::kMicroRows) * Simd::kMicroRows * stride;
  bool summed = false;
  if (tile.method == Method::kDot) {
    std::fill_n(workspace.sums, tile.rows * stride, 0.0F);
    summed = visit(params.w.format, [&](auto format) {
      return dot_sums<Simd, decltype(format)>(params, tile, workspace, stride);
    });
  }
  if (!summed) {
    std::fill_n(workspace.sums, sum_count, 0.0F);
    if (across) {
      visit(params.w.format, [&](auto format) {
        AcrossKernel<Simd, decltype(format)>::run(params, tile, workspace, stride);
      });
    } else {
      panel_sums<Simd>(params, tile, workspace, stride);
    }
  }
  visit(params.out.format, [&](auto format) {
    using F = decltype(format);
    if constexpr (F::kDense) {
      write_tile<Simd, typename F::Element>(params, tile, workspace.sums, stride);
    }
  });
}

}  // namespace mxmm::cpu
