// What it takes to try Blackwell's kernels on a card before they are trusted; see ops/native.h.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/runtime.h"

namespace mxmm::blackwell {

// Whether this is the test build, in which a software model stands for the instructions.
bool is_modelled();

// Whether the driver has those kernels for the current device.
bool can_load();

// A stream and memory that nothing else uses, on the current device. Its work waits for no other
// stream, and leaves any graph capture in another thread intact. It stays on the thread that made
// it.
class Trial {
 public:
  Trial(const Device& device, int device_index);
  ~Trial();
  Trial(const Trial&) = delete;
  Trial(Trial&&) = delete;
  Trial& operator=(const Trial&) = delete;
  Trial& operator=(Trial&&) = delete;

  const cuda::Queue& queue() const { return queue_; }
  // A copy on the device, which lives as long as the trial.
  uint8_t* upload(const std::vector<uint8_t>& bytes);
  // Waits for the stream.
  std::vector<float> download(const uint8_t* values, int64_t count) const;
  void fill(uint8_t* bytes, uint8_t value, int64_t count) const;

 private:
  cuda::Queue queue_;
  int capture_mode_ = 0;  // the thread's own, to be put back
  std::vector<void*> allocations_;
};

}  // namespace mxmm::blackwell
