// The limit for decode: a kernel that reads the weight's bytes and does nothing with them.
#include <cuda_runtime.h>

#include <cstdint>

namespace {

constexpr int kThreads = 512;
constexpr int kLoads = 4;

__global__ void __launch_bounds__(kThreads)
    read_only(const uint4* data, size_t count, uint32_t* sink) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
  uint32_t seen = 0;
  const size_t stride = size_t{gridDim.x} * kThreads;
  for (size_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += kLoads * stride) {
    uint4 v[kLoads] = {};
#pragma unroll
    for (int u = 0; u < kLoads; ++u) {
      if (i + u * stride >= count) continue;
      asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(v[u].x), "=r"(v[u].y), "=r"(v[u].z), "=r"(v[u].w)
                   : "l"(data + i + u * stride));
    }
#pragma unroll
    for (const uint4& word : v) seen ^= word.x ^ word.y ^ word.z ^ word.w;
  }
  if (seen == 0x12345678) *sink = seen;  // keeps the loads alive
}

}  // namespace

extern "C" int launch_read_only(const uint4* data, size_t bytes, uint32_t* sink, int blocks,
                                int overlap, cudaStream_t stream) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(blocks), dim3(kThreads), 0,
                                  stream,       &attribute,     overlap ? 1U : 0U};
  return cudaLaunchKernelEx(&config, read_only, data, bytes / 16, sink);
}
