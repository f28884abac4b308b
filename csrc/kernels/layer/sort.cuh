// What both ways to sort routes share. A route's place is the number of routes that sort before it,
// so every kernel only counts, and the order is stable.
#pragma once

#include "formats/routes.h"
#include "kernels/divisor.cuh"

namespace mxmm::cuda::sorting {

constexpr int kBlockExperts = 8;  // the offsets that one block writes

struct Sort {
  Routes routes;
  Divisor top_k;
  SortedRoutes out;
  // A row of x is `units` accesses, x.column_stride apart.
  View x;
  uint32_t units;

  // Null past the last route. That reads as a dead one, which sorts after all others.
  __device__ const uint32_t* address(uint32_t route) const {
    const uint32_t* address = routes.address(top_k.quotient(route), top_k.remainder(route));
    return route < routes.count() ? address : nullptr;
  }
  __device__ Id id(const uint32_t* address) const { return address ? routes.id(address) : Id{}; }
  __device__ Id id(uint32_t route) const { return id(address(route)); }
};

// A block's copy of one token's row. Its first loads are in flight while the places are counted.
template <typename Unit, int Threads>
class RowCopy {
 public:
  __device__ RowCopy(const Sort& sort, uint32_t token) : sort_(sort), from_(sort.x.row(0, token)) {
    load(0);
  }

  // `rows` are marked as in SortedRoutes.
  __device__ void store(const int32_t* rows, int count) {
    for (uint32_t first = 0; first < sort_.units; first += kUnits, load(first)) {
#pragma unroll 1
      for (int route = 0; route < count; ++route) {
        const int32_t row = rows[route];
        auto* to = reinterpret_cast<Unit*>(sort_.out.x.row(0, row < 0 ? ~row : row));
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
          const uint32_t unit = first + i * Threads + threadIdx.x;
          if (unit < sort_.units) to[unit] = row < 0 ? Unit{} : Unit{held_[i]};
        }
      }
    }
  }

 private:
  static constexpr int kUnits = 512;
  static constexpr int kHeld = kUnits / Threads;

  __device__ void load(uint32_t first) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const uint32_t unit = first + i * Threads + threadIdx.x;
      if (unit < sort_.units) {
        held_[i] = *reinterpret_cast<const Unit*>(from_ + unit * sort_.x.column_stride);
      }
    }
  }

  const Sort& sort_;
  const uint8_t* from_;
  Unit held_[kHeld] = {};
};

}  // namespace mxmm::cuda::sorting
