// The dense values of one 16-byte access.
#pragma once

#include "kernels/quantize/codecs.cuh"

namespace mxmm::cuda {

template <typename Type>
constexpr int kVector = 128 / Type::kBits;
template <typename Type>
using Vector = Chunk<Type, kVector<Type>>;

}  // namespace mxmm::cuda
