#pragma once

namespace mxmm::cuda {

// A function of the driver as that version of CUDA has it. Asked for by name, so that the module
// loads without a driver.
void* driver_function(const char* name, int version = 12000);

}  // namespace mxmm::cuda
