// A batch of matrices in any format and with any strides, as kernels and the CPU back end see it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "formats/formats.h"

namespace mxmm {

// Strides are in bytes, and 0 along a dimension that is broadcast. `data` is null when absent.
struct View {
  uint8_t* data = nullptr;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  MXMM_INLINE uint8_t* row(int64_t batch, int64_t index) const {
    return data + batch * batch_stride + index * row_stride;
  }
};

struct Matrix {
  Format format = Format::kBf16;
  int64_t batches = 0;
  int64_t rows = 0;
  int64_t columns = 0;  // in elements
  View codes;           // a column is one byte of packed codes, or one dense element
  View scales;          // a row and a column are one block
  View global_scale;    // fp32, one column

  MXMM_INLINE bool has_row_scales() const { return global_scale.row_stride != 0; }

  MXMM_INLINE float global(int64_t batch, int64_t row) const {
    return global_scale.data ? *reinterpret_cast<const float*>(global_scale.row(batch, row)) : 1.0F;
  }
};

template <int Bits>
using Storage =
    std::conditional_t<Bits == 32, uint32_t, std::conditional_t<Bits == 16, uint16_t, uint8_t>>;

// Number `index` of a row that holds values of `Type`.
template <typename Type>
MXMM_INLINE float load(const uint8_t* row, int64_t column_stride, int64_t index) {
  if constexpr (Type::kBits == 4) {
    return Type::decode(row[(index >> 1) * column_stride] >> (index & 1) * 4 & 0xf);
  } else if constexpr (Type::kBits == 6) {
    // A little-endian bit stream. A code within one byte reads it twice, and nothing past the row.
    const int64_t bit = 6 * index;
    const uint32_t bits = row[(bit >> 3) * column_stride] | row[((bit + 5) >> 3) * column_stride]
                                                                << 8;
    return Type::decode(bits >> (bit & 7) & 0x3f);
  } else {
    return Type::decode(
        *reinterpret_cast<const Storage<Type::kBits>*>(row + index * column_stride));
  }
}

template <typename F>
MXMM_INLINE float block_scale(const Matrix& matrix, int64_t batch, int64_t row, int64_t column) {
  if constexpr (F::kHasScales) {
    return load<typename F::Scale>(matrix.scales.row(batch, row / F::kBlockRows),
                                   matrix.scales.column_stride, column / F::kBlock);
  } else {
    return 1.0F;
  }
}

// code x block scale. The global scale is left to the caller, who applies it once per sum.
template <typename F>
MXMM_INLINE float scaled_code(const Matrix& matrix, int64_t batch, int64_t row, int64_t column) {
  return load<typename F::Element>(matrix.codes.row(batch, row), matrix.codes.column_stride,
                                   column) *
         block_scale<F>(matrix, batch, row, column);
}

}  // namespace mxmm
