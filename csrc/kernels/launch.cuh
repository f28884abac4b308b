// The one place that launches kernels.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <stdexcept>

#include "kernels/runtime.h"

namespace mxmm::cuda {

constexpr int kMaxDevices = 128;  // torch's device index is an int8

// Throws unless the call succeeded.
void check(cudaError_t status);

// Whether a call that asked about a kernel found an image of it for the current device.
bool has_loaded(cudaError_t status);

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  // Lets the kernel start before its predecessor ends, where the device can. The kernel must call
  // ptx::wait_for_predecessor() before it writes global memory or uses what it reads there.
  bool overlap = false;
  int cluster = 1;
};

template <auto Kernel, typename... Args>
void launch(const Queue& queue, const Grid& grid, const Args&... args) {
  if (grid.blocks > INT32_MAX) throw std::runtime_error("mxmm: the problem needs too many blocks");
  static std::array<std::atomic<bool>, kMaxDevices> raised_limit;
  if (grid.shared_bytes > 0 && !raised_limit[queue.device_index]) {
    check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               queue.device->shared_bytes));
    // Overlapping kernels share an SM only if they agree on its split between L1 and shared memory.
    check(cudaFuncSetAttribute(Kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared));
    raised_limit[queue.device_index] = true;
  }

  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.blocks);
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(queue.stream);
  config.attrs = attributes.data();
  if (grid.overlap && queue.device->has_overlapped_launch()) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  check(cudaLaunchKernelEx(&config, Kernel, args...));
}

}  // namespace mxmm::cuda
