// What every main loop does with the rings and the tensor cores.
#pragma once

#include <cstdint>

#include "kernels/hopper/operands/operand.cuh"
#include "ptx/cluster.cuh"

namespace mxmm::hopper {

template <typename C>
class Consumer {
 public:
  __device__ Consumer(const Arguments& args, Rings<C>& rings)
      : x_(rings.x),
        w_(rings.w),
        to_peer_(ptx::cluster_address(~blockIdx.x & (args.schedule.deal().pair - 1), x_.full()) -
                 x_.full()),
        has_peer_(args.schedule.deal().pair > 1) {}

 protected:
  // One group of wgmmas: `Steps` of a chunk's four, from `first` on.
  template <int Steps = 4, int Count>
  __device__ __forceinline__ static void multiply(const Fragments& fragments, uint32_t x, bool add,
                                                  float (&sums)[Count], int first = 0) {
    const uint64_t tokens = ptx::describe_rows(x);
    ptx::begin_wgmmas();
#pragma unroll
    for (int i = 0; i < Steps; ++i) {
      ptx::wgmma<typename C::Element, typename C::W::Element>(
          sums, fragments.a[first + i], tokens + (first + i) * (32 >> ptx::kDescribedBytesLog2),
          add || i > 0);
    }
    ptx::commit_wgmmas();
  }

  // Fragments that are in flight where a loop begins anew would seem to ptxas to be live from the
  // kernel's start, and so through its other loops. This use shows
  // it that they begin as the zeros before their loop.
  __device__ void end_lifetime(const Fragments& fragments, int first_step = 0) const {
#pragma unroll
    for (int step = first_step; step < 4 && (C::kIsWide || C::kFolds); ++step)
      ptx::feign_use(fragments.a[step], x_.full());
  }

  // The last stage is read again in place of a next one, which spares the loop a branch.
  __device__ uint32_t await_next_w(bool exists) const {
    Ring next = w_;
    if (exists) next.advance();
    next.wait_until_full();
    return next.stage();
  }

  // Only after a wgmma has taken the stage's last codes. An arrival can overtake loads that nothing
  // has used yet, and the copy engine would then overwrite what they read.
  __device__ void release_w() {
    ptx::arrive_for_warp<C::W::kHasScales>(w_.empty());
    w_.advance();
  }

  // Each block of a pair fills half of every stage of x in both, so both must be told.
  __device__ void release_x(uint32_t barrier, bool wanted) const {
    ptx::arrive_for_warp<C::X::kHasScales>(barrier, barrier + to_peer_, wanted, has_peer_);
  }

  Ring &x_, &w_;

 private:
  uint32_t to_peer_;
  bool has_peer_;
};

}  // namespace mxmm::hopper
