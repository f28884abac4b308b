#include "ops/context.h"

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include "ops/native.h"

namespace mxmm::ops {
namespace {

// The getter lives in libtorch_cuda; linking it would break the import under a CPU-only torch.
void* current_stream(int32_t device_index) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    STD_TORCH_CHECK(symbol, "this torch has no CUDA streams; install a CUDA build of torch");
    return reinterpret_cast<Getter>(symbol);
  }();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(getter(device_index, &stream));
  return stream;
}

int32_t usable_device(const Tensor& tensor) {
  STD_TORCH_CHECK(kWithCuda,
                  "got a CUDA tensor, but mxmm was built without CUDA. Put the CUDA Toolkit's nvcc "
                  "on PATH and reinstall mxmm with pip's --no-cache-dir, or use CPU tensors");
  return tensor.get_device_index();
}

}  // namespace

cpu::Threads cpu_threads() {
  return {static_cast<int>(torch::stable::get_num_threads()),
          [](int64_t count, int64_t grain, const cpu::Threads::Body& body) {
            torch::stable::parallel_for(0, count, grain, body);
          }};
}

CudaScope::CudaScope(const Tensor& tensor) : guard_(usable_device(tensor)) {
  if constexpr (kWithCuda) {
    const int32_t index = tensor.get_device_index();
    const Device& card = introduce(cuda::use_device(index), index);
    void* const stream = current_stream(index);
    device_ = cuda::share_of(card, stream);
    queue_ = {&device_, index, stream};
  }
}

}  // namespace mxmm::ops
