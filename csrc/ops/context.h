// Where an op's work runs: torch's CPU thread pool, or its current stream on the tensors' GPU.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include "cpu/parallel.h"
#include "kernels/runtime.h"
#include "ops/operand.h"

namespace mxmm::ops {

// Code under `if constexpr (kWithCuda)` may call launchers that a CPU-only build doesn't link.
#ifdef MXMM_WITH_CUDA
constexpr bool kWithCuda = true;
#else
constexpr bool kWithCuda = false;
#endif

cpu::Threads cpu_threads();

// Makes the tensor's GPU current while it lives. Raises, with the remedy, if this build has no
// kernels for that GPU.
class CudaScope {
 public:
  explicit CudaScope(const Tensor& tensor);
  const cuda::Queue& queue() const { return queue_; }

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  Device device_;
  cuda::Queue queue_;
};

}  // namespace mxmm::ops
