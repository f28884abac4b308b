// fp32 results keep cuBLAS from adding parts of a sum in 16 bits, whatever torch's flags allow.
#include "ops/torch_matmul.h"

#include <torch/csrc/stable/ops.h>

#include <array>
#include <bitset>
#include <utility>

#include "kernels/capture.h"
#include "ops/context.h"
#include "ops/memory.h"

namespace mxmm::ops {
namespace {

Tensor as_tensor(const Site& site, const Matrix& matrix, bool turned = false) {
  const View& view = matrix.codes;
  const int64_t item = info(matrix.format).code_bits / 8;
  std::array<int64_t, 3> sizes{matrix.batches, matrix.rows, matrix.columns};
  std::array<int64_t, 3> strides{view.batch_stride / item, view.row_stride / item,
                                 view.column_stride / item};
  // A lone row or matrix has no stride, but torch would copy one whose stride is too short.
  if (sizes[1] == 1) strides[1] = ceil_div<int64_t>(sizes[2] * strides[2], 8) * 8;
  if (sizes[0] == 1) strides[0] = sizes[1] * strides[1];
  if (turned) std::swap(sizes[1], sizes[2]), std::swap(strides[1], strides[2]);
  return torch::stable::from_blob(view.data, sizes, strides, site.like.device(),
                                  dense_dtype(matrix.format));
}

}  // namespace

bool multiply_by_torch(const Site& site, const LinearParams& params) {
  // torch makes a cuBLAS handle in a thread's first product, which would void a graph's capture.
  thread_local std::bitset<INT8_MAX + 1> has_handle;
  if constexpr (kWithCuda) {
    if (!has_handle[site.queue.device_index] && cuda::is_capturing(site.queue)) return false;
  }
  using torch::stable::detail::from;
  std::array<StableIValue, 4> stack{from(as_tensor(site, params.x)),
                                    from(as_tensor(site, params.w, !params.transposed)),
                                    from(ScalarType::Float), from(as_tensor(site, params.out))};
  // torch refuses fp16 under allow_fp16_accumulation, and may find no memory for cuBLAS.
  const bool succeeded = quietly([&] {
    return torch_call_dispatcher("aten::bmm", "dtype_out", stack.data(), TORCH_ABI_VERSION) ==
           AOTI_TORCH_SUCCESS;
  });
  if (!succeeded) return false;
  const auto result = torch::stable::detail::to<Tensor>(stack[0]);  // to release it
  has_handle[site.queue.device_index] = true;
  return true;
}

}  // namespace mxmm::ops
