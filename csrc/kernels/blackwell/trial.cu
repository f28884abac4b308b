#include "kernels/blackwell/trial.h"
#include "kernels/launch.cuh"

namespace mxmm::blackwell {
namespace {

using cuda::check;
using cuda::Queue;

// Built for the same targets as the kernels beside it.
__global__ void blackwell_witness() {}

cudaStream_t stream_of(const Queue& queue) { return static_cast<cudaStream_t>(queue.stream); }

int exchange_capture_mode(int wanted) {
  auto mode = static_cast<cudaStreamCaptureMode>(wanted);
  cudaThreadExchangeStreamCaptureMode(&mode);
  return mode;
}

}  // namespace

bool is_modelled() {
#ifdef MXMM_BLACKWELL_MODEL
  return true;
#else
  return false;
#endif
}

bool can_load() {
  cudaFuncAttributes image{};
  return cuda::has_loaded(cudaFuncGetAttributes(&image, blackwell_witness));
}

// In any mode but the relaxed one, allocating or waiting would void another thread's capture.
Trial::Trial(const Device& device, int device_index)
    : queue_{&device, device_index, nullptr},
      capture_mode_(exchange_capture_mode(cudaStreamCaptureModeRelaxed)) {
  cudaStream_t stream = nullptr;
  const cudaError_t status = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  if (status != cudaSuccess) exchange_capture_mode(capture_mode_);
  check(status);
  queue_.stream = stream;
}

// cudaFree would wait for the whole device. After an error there is nothing more to be done here.
Trial::~Trial() {
  for (void* allocation : allocations_) cudaFreeAsync(allocation, stream_of(queue_));
  cudaStreamSynchronize(stream_of(queue_));
  cudaStreamDestroy(stream_of(queue_));
  exchange_capture_mode(capture_mode_);
  cudaGetLastError();
}

uint8_t* Trial::upload(const std::vector<uint8_t>& bytes) {
  void* copy = nullptr;
  check(cudaMallocAsync(&copy, bytes.size(), stream_of(queue_)));
  allocations_.push_back(copy);
  check(
      cudaMemcpyAsync(copy, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream_of(queue_)));
  check(cudaStreamSynchronize(stream_of(queue_)));
  return static_cast<uint8_t*>(copy);
}

std::vector<float> Trial::download(const uint8_t* values, int64_t count) const {
  std::vector<float> copy(count);
  check(cudaMemcpyAsync(copy.data(), values, count * sizeof(float), cudaMemcpyDeviceToHost,
                        stream_of(queue_)));
  check(cudaStreamSynchronize(stream_of(queue_)));
  return copy;
}

void Trial::fill(uint8_t* bytes, uint8_t value, int64_t count) const {
  check(cudaMemsetAsync(bytes, value, count, stream_of(queue_)));
}

}  // namespace mxmm::blackwell
