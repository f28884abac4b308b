// The activation and the sum over routes. In both, a thread makes 16 bytes of one output row from
// loads that are all in flight together.
#include "kernels/layer/activation.cuh"
#include "kernels/layer/layer.h"
#include "kernels/quantize/codecs.cuh"
#include "kernels/quantize/tiling.cuh"
#include "ptx/grid.cuh"

namespace mxmm::cuda {
namespace {

// Each job has vector(), for the output's chunk of that index, and scalar(), for any strides.
// `Short` is set for a few rows between matmuls, where only latency counts.
//
// A branch on the weights' width would keep the loads from overlapping.
template <int WeightBits>
struct SumJob {
  RouteSum sum;

  template <typename Type, bool Short>
  __device__ __forceinline__ Vector<Type> vector(uint32_t token, uint32_t chunk, uint32_t) const {
    // Routes in flight. Fewer leave registers for the threads that full bandwidth needs.
    constexpr int kBatch = Short ? 8 : 4;
    const uint32_t top_k = sum.weights.columns;
    const uint32_t y_rows = sum.y.rows;
    float totals[kVector<Type>] = {};
#pragma unroll 1
    for (uint32_t first = 0; first < top_k; first += kBatch) {
      uint32_t rows[kBatch];
      uint32_t weights[kBatch];
      const View& factors = sum.weights.codes;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t slot = min(first + i, top_k - 1);
        rows[i] = sum.row(token, slot);
        weights[i] = *reinterpret_cast<const Storage<WeightBits>*>(factors.row(0, token) +
                                                                   slot * factors.column_stride);
      }
      Vector<Type> values[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= top_k) rows[i] = y_rows;
        if (rows[i] < y_rows) {
          values[i] = reinterpret_cast<const Vector<Type>*>(sum.y.codes.row(0, rows[i]))[chunk];
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        auto weight = bit_cast<float>(weights[i]);
        if constexpr (WeightBits == 16) {
          weight = sum.weights.format == Format::kBf16 ? unpack<BF16>(weights[i], 0)
                                                       : unpack<F16>(weights[i], 0);
        }
        if (rows[i] >= y_rows) weight = -0.0F;  // +0 would change a total of -0
#pragma unroll
        for (int j = 0; j < kVector<Type>; ++j) totals[j] = fmaf(weight, values[i][j], totals[j]);
      }
    }
    return Vector<Type>::of(totals);
  }

  template <typename Type>
  __device__ __forceinline__ float scalar(uint32_t token, uint32_t column) const {
    return sum.at<Type>(token, column);
  }
};

template <typename Type, bool Short>
using VectorTiling = Tiling<kVector<Type>, 1, Short ? 128 : 256>;
using ScalarTiling = Tiling<1, 1>;

// Without the second bound, ptxas saves registers by using each load before it starts the next.
template <typename Job, typename Type, bool Short>
__global__ void __launch_bounds__(VectorTiling<Type, Short>::kThreads, 4)
    write_vectors(const Job job, const View out, const VectorTiling<Type, Short> tiling) {
  const Place place = tiling.place();
  ptx::release_successor();
  ptx::wait_for_predecessor();
  if (!place.has(0)) return;
  reinterpret_cast<Vector<Type>*>(out.row(0, place.row))[place.chunk(0)] =
      job.template vector<Type, Short>(place.row, place.chunk(0), place.chunks);
}

template <typename Job>
__global__ void __launch_bounds__(ScalarTiling::kThreads)
    write_scalars(const Job job, const Matrix out, const ScalarTiling tiling) {
  const Place place = tiling.place();
  ptx::release_successor();
  ptx::wait_for_predecessor();
  if (!place.has(0)) return;
  visit_dense(out.format, [&](auto type) {
    using Type = decltype(type);
    store_dense<Type>(out.codes.row(0, place.row), place.chunk(0),
                      job.template scalar<Type>(place.row, place.chunk(0)));
  });
}

template <typename Type, typename Job>
void launch_vectors(const Queue& queue, const Job& job, const Matrix& out) {
  const VectorTiling<Type, true> short_tiling(out);
  Grid grid = short_tiling.grid(true);
  if (grid.blocks <= 4 * int64_t{queue.device->sms}) {
    // Unused, but it selects the matmul kernels' split of L1, so that they can share an SM.
    grid.shared_bytes = 16;
    launch<write_vectors<Job, Type, true>>(queue, grid, job, out.codes, short_tiling);
    return;
  }
  const VectorTiling<Type, false> tiling(out);
  launch<write_vectors<Job, Type, false>>(queue, tiling.grid(true), job, out.codes, tiling);
}

// `in` is the matrix that the job reads in vectors, and has the output's format.
template <typename Job>
void run(const Queue& queue, const Job& job, const Matrix& in, const Matrix& out) {
  if (out.rows == 0 || out.columns == 0) return;
  const int count = 128 / info(out.format).code_bits;
  if (has_vector_rows(in, count, 16) && has_vector_rows(out, count, 16)) {
    visit_dense(out.format, [&](auto type) { launch_vectors<decltype(type)>(queue, job, out); });
    return;
  }
  const ScalarTiling tiling(out);
  launch<write_scalars<Job>>(queue, tiling.grid(true), job, out, tiling);
}

}  // namespace

void activate(const Queue& queue, const Matrix& in, const Activation& activation,
              const Matrix& out) {
  run(queue, ActivationJob{in, activation}, in, out);
}

void sum_routes(const Queue& queue, const RouteSum& sum, const Matrix& out) {
  if (sum.weights.format == Format::kFp32) {
    run(queue, SumJob<32>{sum}, sum.y, out);
  } else {
    run(queue, SumJob<16>{sum}, sum.y, out);
  }
}

}  // namespace mxmm::cuda
