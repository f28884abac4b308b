// Ordering between consecutive kernels of a stream. Before sm_90 kernels don't overlap.
#pragma once

namespace mxmm::ptx {

// Returns once the kernels before this one have ended and their writes are visible.
__device__ __forceinline__ void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel's blocks start, up to their own wait.
__device__ __forceinline__ void release_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace mxmm::ptx
