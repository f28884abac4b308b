// The norm before a product: x rsqrt(mean(x x) + eps) weight, in fp32 and rounded once.
#pragma once

#include "formats/matrix.h"

namespace mxmm {

struct Norm {
  Matrix weight;  // dense, one row
  float eps = 0;

  MXMM_INLINE float weight_at(int64_t column) const {
    const View& view = weight.codes;
    return weight.format == Format::kBf16   ? load<BF16>(view.data, view.column_stride, column)
           : weight.format == Format::kFp16 ? load<F16>(view.data, view.column_stride, column)
                                            : load<F32>(view.data, view.column_stride, column);
  }

  MXMM_INLINE int64_t weight_bytes() const {
    return weight.columns * (weight.format == Format::kFp32 ? 4 : 2);
  }

  // Whether a kernel can copy the weight in aligned chunks, beside those of rows in `format`.
  bool comes_in_chunks(Format format) const {
    return (weight.format == format || weight.format == Format::kFp32) &&
           weight.codes.column_stride == info(weight.format).code_bits / 8 &&
           reinterpret_cast<intptr_t>(weight.codes.data) % 16 == 0 &&
           weight.columns * info(format).code_bits % 128 == 0;
  }
};

}  // namespace mxmm
