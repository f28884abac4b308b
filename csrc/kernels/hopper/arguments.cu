#include <cudaTypedefs.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "kernels/driver.h"
#include "kernels/hopper/host.h"
#include "kernels/quantize/tiling.cuh"

namespace mxmm::hopper {
namespace {

constexpr cuuint64_t kLargestStride = (cuuint64_t{1} << 40) - kChunkBytes;

PFN_cuTensorMapEncodeTiled_v12000 encoder() {
  static void* const found = cuda::driver_function("cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(found);
}

// The driver documents no stride below the size of what it steps over. So the map of a view that
// broadcasts has one matrix, and the op has separated rows that overlap.
bool has_distinct_batches(const Matrix& matrix) {
  return matrix.batches > 1 && matrix.codes.batch_stride != 0;
}

cuuint64_t whole(int64_t value) { return static_cast<cuuint64_t>(value); }

cuuint64_t bytes_of_row(const Matrix& matrix) {
  return whole(matrix.columns * info(matrix.format).code_bits / 8);
}

// Boxes are swizzled if their width allows.
CUtensorMap encode(uint8_t* data, const cuuint64_t (&sizes)[3], const cuuint64_t (&strides)[2],
                   int box_row_bytes, int box_rows, int box_matrices) {
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_row_bytes),
                            static_cast<cuuint32_t>(box_rows),
                            static_cast<cuuint32_t>(box_matrices)};
  const cuuint32_t steps[] = {1, 1, 1};
  const CUtensorMapSwizzle swizzle = box_row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                           : CU_TENSOR_MAP_SWIZZLE_NONE;
  CUtensorMap map;
  const CUresult status =
      encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, data, sizes, strides, box, steps,
                CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("mxmm: the driver refused a tensor map, with error " +
                             std::to_string(status));
  }
  return map;
}

// The codes as [matrix][row][byte].
CUtensorMap tensor_map(const Matrix& matrix, int planes, int box_row_bytes, int box_rows) {
  const View& view = matrix.codes;
  const cuuint64_t sizes[] = {bytes_of_row(matrix), whole(matrix.rows),
                              whole((has_distinct_batches(matrix) ? matrix.batches : 1) * planes)};
  cuuint64_t strides[] = {whole(view.row_stride),
                          whole(planes > 1 ? matrix.rows * view.row_stride : view.batch_stride)};
  if (sizes[1] == 1) strides[0] = ceil_div<cuuint64_t>(sizes[0], kChunkBytes) * kChunkBytes;
  if (sizes[2] == 1) strides[1] = std::min(strides[0] * sizes[1], kLargestStride);
  if (strides[0] < sizes[0] || strides[1] == 0) {
    throw std::logic_error("mxmm: a tensor map would have rows or matrices that coincide");
  }
  return encode(view.data, sizes, strides, box_row_bytes, box_rows, 1);
}

// The codes as [row][which half of the matrix][byte], where a batch's rows follow the last one's.
CUtensorMap paired_map(const Matrix& w, int box_row_bytes, int box_rows) {
  const int64_t rows = (has_distinct_batches(w) ? w.batches : 1) * w.rows - w.rows / 2;
  return encode(w.codes.data, {bytes_of_row(w), 2, whole(rows)},
                {whole(w.rows / 2 * w.codes.row_stride), whole(w.codes.row_stride)}, box_row_bytes,
                2, box_rows / 2);
}

}  // namespace

Arguments make_arguments(const Job& job, int box_row_bytes, int box_rows) {
  const Shape& shape = job.shape;
  LinearParams params = job.params;
  const std::optional<Activation>& activation = job.fusion.activation;
  const RowView order = job.fusion.order(params.n());
  const int w_matrix_step = order.paired ? static_cast<int>(params.n()) : 1;
  const bool has_out_map = !activation && params.is_plain() && params.out.format != Format::kFp32 &&
                           params.out.codes.row_stride % kChunkBytes == 0;
  const Matrix& c = params.c;
  const bool has_vectors =
      info(params.out.format).dense() && cuda::has_vector_rows(params.out, 8, kChunkBytes) &&
      (c.codes.data == nullptr ||
       (info(c.format).code_bits == 16 && cuda::has_vector_rows(c, 8, kChunkBytes)));
  const CUtensorMap out_map =
      has_out_map ? tensor_map(params.out, 1, 2 * kGroupRows, shape.out_box_tokens())
                  : CUtensorMap{};
  if (shape.swapped()) std::swap(params.x, params.w);
  Matrix x = params.x;
  // Interleaving spreads the last columns over a whole chunk.
  if (shape.folds()) x.columns = row_bytes(RowLayout::kInterleaved, x.columns);
  const int pair = job.deal.pair;
  // A pair's second box ends with the last token, and begins at a multiple of 8 rows, where the
  // swizzle repeats. So the two may overlap, and write some rows twice.
  const auto box_for = [&](int64_t tokens) {
    return static_cast<int>(tokens - (pair == 1 ? 0 : tokens / 16 * 8));
  };
  const int box_tokens = box_for(std::min<int64_t>(x.rows, shape.tokens));
  // A group's last box runs on into the next group, whose sums are never stored.
  const int last_box_tokens = !params.grouped() ? box_for((x.rows - 1) % shape.tokens + 1)
                              : shape.is_wide()
                                  ? static_cast<int>(std::min<int64_t>(x.rows, kGroupBoxTokens))
                                  : box_tokens;
  const CUtensorMap x_map = tensor_map(x, job.planes, kChunkRowBytes, box_tokens);
  const bool has_two_boxes = last_box_tokens != box_tokens;
  const bool halves_sums = shape.sum_parts(job.deal.cluster) == 2;
  const int64_t idle_k = -params.k() & (shape.stage_k() - 1);
  const int idle_chunks = static_cast<int>(idle_k) / shape.chunk_k();
  return {job.layout,
          has_distinct_batches(x) ? job.planes : 0,
          has_distinct_batches(params.w) ? w_matrix_step : 0,
          (idle_chunks - idle_chunks % shape.least_chunks()) / shape.x_chunks(),
          shape.tokens,
          box_tokens,
          last_box_tokens,
          has_out_map,
          has_vectors,
          params.grouped() || halves_sums || shape.tokens % shape.out_box_tokens() != 0,
          halves_sums,
          job.keeps_sums ? INT32_MAX : kRunChunks,
          activation.has_value(),
          order,
          activation.value_or(Activation{}),
          static_cast<float4*>(job.partial_sums),
          job.largest_scales,
          Schedule(params, shape, job.deal, job.planes),
          params,
          x_map,
          has_two_boxes ? tensor_map(x, job.planes, kChunkRowBytes, last_box_tokens) : x_map,
          order.paired ? paired_map(params.w, box_row_bytes, box_rows)
                       : tensor_map(params.w, 1, box_row_bytes, box_rows),
          out_map};
}

}  // namespace mxmm::hopper
