// The CUDA runtime as the op layer sees it, free of CUDA headers.
#pragma once

#include <new>

#include "plan/device.h"

namespace mxmm::cuda {

// The driver loads a kernel at its first launch, into memory that torch's cache may hold.
struct OutOfMemory : std::bad_alloc {
  const char* what() const noexcept override {
    return "CUDA out of memory. The driver found no room for mxmm's kernels; "
           "torch.cuda.empty_cache() may make some";
  }
};

// Where a launch goes.
struct Queue {
  const Device* device = nullptr;
  int device_index = 0;
  void* stream = nullptr;
};

// Makes the device current in our copy of the runtime, which gives a new thread its context, and
// describes it. Throws if this build has no kernels for it.
const Device& use_device(int index);

// The part of the device that a stream's kernels run on, which in a green context is not all.
Device share_of(Device device, void* stream);

}  // namespace mxmm::cuda
