#include <cudaTypedefs.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <stdexcept>
#include <string>

#include "kernels/capture.h"
#include "kernels/driver.h"
#include "kernels/hopper/launch.h"
#include "kernels/launch.cuh"
#include "kernels/runtime.h"

namespace mxmm::cuda {
namespace {

// Built for the same targets as every kernel, so its attributes tell which image the driver chose.
__global__ void witness() {}

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, index));
  return value;
}

int driver_version() {
  int version = 0;
  check(cudaDriverGetVersion(&version));
  return version;
}

std::string release_name(int version) {
  return "CUDA " + std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

[[noreturn]] void refuse(int index, cudaError_t status) {
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, index);
  const std::string capability =
      std::to_string(major) + "." +
      std::to_string(attribute(cudaDevAttrComputeCapabilityMinor, index));
  const std::string rebuild = "reinstall mxmm with TORCH_CUDA_ARCH_LIST=" + capability;
  std::string remedy = major < 8 ? "It needs 8.0 or later" : "To build them for it, " + rebuild;
  if (status == cudaErrorUnsupportedPtxVersion) {
    remedy = "This build has only PTX for it, which is from " + release_name(CUDART_VERSION) +
             " and too new for the driver's " + release_name(driver_version()) +
             ". Update the driver, or " + rebuild;
  }
  throw std::runtime_error("mxmm cannot load its kernels on this GPU of compute capability " +
                           capability + " (" + cudaGetErrorString(status) + "). " + remedy);
}

Device describe(int index) {
  cudaFuncAttributes image{};
  const cudaError_t status = cudaFuncGetAttributes(&image, witness);
  if (!has_loaded(status)) refuse(index, status);
  bool has_wgmma = false;
  if constexpr (hopper::kBuilt) has_wgmma = image.ptxVersion == 90 && hopper::can_load();
  return {image.ptxVersion, attribute(cudaDevAttrMultiProcessorCount, index),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index),
          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, index), has_wgmma};
}

bool has_context_on(int index) {
  static const auto get_context =
      reinterpret_cast<PFN_cuCtxGetCurrent_v4000>(driver_function("cuCtxGetCurrent"));
  CUcontext context = nullptr;
  if (get_context(&context) != CUDA_SUCCESS || context == nullptr) return false;
  int current = 0;
  check(cudaGetDevice(&current));
  return current == index;
}

}  // namespace

void* driver_function(const char* name, [[maybe_unused]] int version) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault));
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault));
#endif
  if (function == nullptr) throw std::runtime_error("mxmm: the driver is too old for this GPU");
  return function;
}

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory();
  std::string message = std::string("mxmm: CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorInsufficientDriver) {
    message += ". Update the driver, or reinstall mxmm with the nvcc of an older CUDA Toolkit";
  }
  throw std::runtime_error(message);
}

bool has_loaded(cudaError_t status) {
  cudaGetLastError();
  // A full card says nothing about the build, and the answer is kept for good.
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory();
  return status == cudaSuccess;
}

const Device& use_device(int index) {
  static std::array<Device, kMaxDevices> devices;
  static std::mutex mutex;
  // This binds the primary context, and so would take the thread out of a green one.
  if (!has_context_on(index)) check(cudaSetDevice(index));
  const std::scoped_lock lock(mutex);
  Device& device = devices.at(index);
  if (device.arch == 0) device = describe(index);
  return device;
}

bool is_capturing(const Queue& queue) {
  cudaStreamCaptureStatus status{};
  const bool known =
      cudaStreamIsCapturing(static_cast<cudaStream_t>(queue.stream), &status) == cudaSuccess;
  cudaGetLastError();
  return !known || status != cudaStreamCaptureStatusNone;
}

Device share_of(Device device, [[maybe_unused]] void* stream) {
#if CUDA_VERSION >= 12040
  constexpr int kVersion = 12040;  // the first with green contexts
  static const bool may_be_green = driver_version() >= kVersion;
  if (!may_be_green) return device;
  static const auto get_green = reinterpret_cast<PFN_cuStreamGetGreenCtx_v12040>(
      driver_function("cuStreamGetGreenCtx", kVersion));
  static const auto get_resource = reinterpret_cast<PFN_cuGreenCtxGetDevResource_v12040>(
      driver_function("cuGreenCtxGetDevResource", kVersion));
  CUgreenCtx green = nullptr;
  if (get_green(static_cast<CUstream>(stream), &green) != CUDA_SUCCESS || green == nullptr) {
    return device;
  }
  CUdevResource resource{};
  if (get_resource(green, &resource, CU_DEV_RESOURCE_TYPE_SM) != CUDA_SUCCESS) return device;
  const auto sms = static_cast<int>(resource.sm.smCount);
#if CUDA_VERSION >= 13000
  const auto together = static_cast<int>(resource.sm.smCoscheduledAlignment);
#else
  const int together = sms;
#endif
  device.idle_sms = device.sms - sms;
  device.sms = sms;
  device.largest_cluster = std::clamp(together, 1, device.largest_cluster);
#endif
  return device;
}

}  // namespace mxmm::cuda
