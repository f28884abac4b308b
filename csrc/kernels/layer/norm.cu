// The norm as a launch of its own, with a block for each row.
#include "kernels/layer/norm.cuh"

#include "kernels/layer/layer.h"
#include "kernels/quantize/tiling.cuh"
#include "ptx/grid.cuh"

namespace mxmm::cuda {
namespace {

// Shared memory holds [partials][row][weight].
template <typename Type>
__global__ void __launch_bounds__(kNormThreads)
    norm_vectors(const View x, const __grid_constant__ Norm norm, const View out) {
  extern __shared__ __align__(128) uint8_t shared[];
  const uint32_t partials = ptx::shared_address(shared);
  const uint32_t start = partials + kNormPartialsBytes;
  const uint32_t bytes = static_cast<uint32_t>(norm.weight.columns) * (Type::kBits / 8);
  const SharedNorm<Type> row(norm, start + threadIdx.x * kChunkBytes, start + bytes);
  const uint8_t* from = x.row(0, blockIdx.x);
  uint8_t* to = out.row(0, blockIdx.x);
  ptx::release_successor();
  if (blockIdx.x == 0) row.warm_l2();
  ptx::wait_for_predecessor();
  row.copy_row(from, bytes);
  row.copy_weight();
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  row.post(partials);
  __syncthreads();
  row.scale(partials, [&](uint32_t at, const Vector<Type>& values) {
    *reinterpret_cast<Vector<Type>*>(to + at) = values;
  });
}

// For any strides and length.
template <typename Type>
__global__ void __launch_bounds__(kNormThreads)
    norm_scalars(const View x, const __grid_constant__ Norm norm, const View out) {
  extern __shared__ __align__(128) uint8_t shared[];
  const uint32_t partials = ptx::shared_address(shared);
  const auto columns = static_cast<uint32_t>(norm.weight.columns);
  const auto value = [&](uint32_t column) {
    return load<Type>(x.row(0, blockIdx.x), x.column_stride, column);
  };
  ptx::release_successor();
  ptx::wait_for_predecessor();
  float squares = 0;
  for (uint32_t first = threadIdx.x * kVector<Type>; first < columns;
       first += kNormThreads * kVector<Type>) {
#pragma unroll
    for (int j = 0; j < kVector<Type>; ++j) {
      const float term = first + j < columns ? value(first + j) : 0;
      squares = fmaf(term, term, squares);
    }
  }
  post_squares(squares, partials);
  __syncthreads();
  const float factor = norm_factor(norm, partials);
  for (uint32_t column = threadIdx.x; column < columns; column += kNormThreads) {
    store_dense<Type>(out.row(0, blockIdx.x), column,
                      value(column) * factor * norm.weight_at(column));
  }
}

}  // namespace

void rms_norm(const Queue& queue, const Matrix& x, const Norm& norm, const Matrix& out) {
  if (x.rows == 0 || x.columns == 0) return;
  const int64_t bytes =
      kNormPartialsBytes + x.columns * info(x.format).code_bits / 8 + norm.weight_bytes();
  const bool vectors = norm.comes_in_chunks(x.format) && has_vector_rows(x, 1, kChunkBytes) &&
                       bytes <= queue.device->shared_bytes;
  const Grid grid{x.rows, kNormThreads, vectors ? static_cast<int>(bytes) : kNormPartialsBytes,
                  true};
  visit_dense(x.format, [&](auto type) {
    using Type = decltype(type);
    if (vectors) {
      launch<norm_vectors<Type>>(queue, grid, x.codes, norm, out.codes);
    } else {
      launch<norm_scalars<Type>>(queue, grid, x.codes, norm, out.codes);
    }
  });
}

}  // namespace mxmm::cuda
