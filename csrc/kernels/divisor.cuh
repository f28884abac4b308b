#pragma once

#include <algorithm>
#include <cstdint>

namespace mxmm::cuda {

// Divides in two multiplies. The GPU has no instruction for it, and the 20 dependent ones that it
// takes instead would stand between a block's start and its first load.
class Divisor {
 public:
  explicit Divisor(uint32_t value) : inverse_(UINT64_MAX / std::max(value, 1U)), value_(value) {}

  __host__ __device__ uint32_t value() const { return value_; }
  // Exact for every n below 2^32 - 1.
  __device__ uint32_t quotient(uint32_t n) const { return __umul64hi(inverse_, n + 1); }
  __device__ uint32_t remainder(uint32_t n) const { return n - quotient(n) * value_; }

 private:
  uint64_t inverse_;
  uint32_t value_;
};

}  // namespace mxmm::cuda
