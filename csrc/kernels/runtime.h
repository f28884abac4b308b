// The CUDA runtime as the op layer sees it, free of CUDA headers.
#pragma once

#include "plan/device.h"

namespace mxmm::cuda {

// Where a launch goes.
struct Queue {
  const Device* device = nullptr;
  int device_index = 0;
  void* stream = nullptr;
};

// Makes the device current in our copy of the runtime, which gives a new thread its context, and
// describes it. Throws if this build has no kernels for it.
const Device& use_device(int index);

}  // namespace mxmm::cuda
