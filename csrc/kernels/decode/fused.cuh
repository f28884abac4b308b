// What the decode kernels do for a Fusion, before and after their main loops.
#pragma once

#include "kernels/groups.cuh"
#include "kernels/layer/norm.cuh"
#include "kernels/loader.cuh"
#include "kernels/quantize/codecs.cuh"
#include "kernels/quantize/tiling.cuh"
#include "plan/fusion.h"
#include "ptx/grid.cuh"

namespace mxmm::cuda {

// How a pass is written. A residual is a `c` that is added as it is, where it and the output have
// x's format, and x has no scales. Any other counts among the options.
// NOLINTNEXTLINE(performance-enum-size): a kernel compares a word of its parameters as it lies
enum class Ending : uint32_t { kPlain, kOptions, kResidual, kActivation };

// A Fusion as the kernel reads it.
struct Fused {
  RowView order;
  int output_shift = 0;  // from a row in that order to its column of the output
  Ending ending = Ending::kPlain;
  bool is_lone = false;
  Activation activation;
  LoneRoutes lone;
  Norm norm;
  int weight_offset = 0;
  int partials_offset = 0;
  int ring_offset = 0;  // 0 without a norm
};

// All but its offsets in shared memory.
inline Fused fused_of(const LinearParams& params, const Problem& problem, const Plan& plan,
                      const Fusion& fusion) {
  Fused fused;
  if (!params.is_plain()) {
    const Format x = params.x.format;
    const bool adds = fuses(plan.tokens, x) && params.c.format == x && params.out.format == x &&
                      params.beta == 1 && params.x.global_scale.data == nullptr;
    fused.ending = adds ? Ending::kResidual : Ending::kOptions;
  }
  if (fusion.activation) {
    fused.ending = Ending::kActivation;
    fused.activation = *fusion.activation;
    fused.output_shift = fused.activation.inputs_log2();
    fused.order = fusion.order(problem.n);
  }
  if (fusion.lone) {
    fused.is_lone = true;
    fused.lone = *fusion.lone;
  }
  fused.norm = fusion.norm.value_or(Norm{});
  return fused;
}

// The whole warp calls. A gate's up is in the next lane. Both are first rounded, as they would be
// on their way through memory.
template <typename X>
__device__ __forceinline__ float activate_in_warp(const Activation& activation, bool has_ups,
                                                  float value) {
  const float own = unpack<typename X::Element>(narrow_pair(X::kId, value, 0), 0);
  const float next = __shfl_xor_sync(kWholeWarp, own, 1);
  return activation(own, has_ups ? next : 1);
}

// As place_in_group, where the batch of `work` is the number of a route.
__device__ __forceinline__ bool place_by_route(const LoneRoutes& lone, Work& work) {
  const Routes& routes = lone.routes;
  const int route = work.batch;
  if (lone.rows != nullptr) ptx::wait_for_predecessor();
  const uint32_t* id = routes.address(0, route);
  const uint32_t expert = routes.bucket({__ldcg(id), routes.wide ? __ldcg(id + 1) : 0});
  if (lone.rows != nullptr && work.first_row == 0 && threadIdx.x == 0) {
    lone.rows[route] = routes.marked(route, expert);
  }
  // The reduction tells the compiler that the lanes agree.
  const uint32_t agreed = __reduce_max_sync(~0U, expert);
  work.batch = static_cast<int>(agreed);
  work.first_token = route;
  if (agreed < routes.experts) return true;
  ptx::wait_for_predecessor();  // or the kernel might end before the one that it follows
  return false;
}

// Gives a block of a grouped product its expert and tokens, or returns false if it has none.
template <int Tokens>
__device__ bool place(const LinearParams& params, const Fused& fused, Work& work) {
  if (fused.is_lone) return place_by_route(fused.lone, work);
  Work outputs = work;  // which may be filled with zeros
  outputs.first_row >>= fused.output_shift;
  outputs.rows >>= fused.output_shift;
  const bool has_tokens = place_in_group<Tokens>(params, outputs);
  work = {outputs.batch, outputs.first_token, outputs.tokens, work.first_row, work.rows};
  return has_tokens;
}

// A lone row of x, normalised in shared memory. Each step's columns lie there as the first token of
// a stage would, and the sums of the tokens that mma.sync finds behind them are never stored.
// Without a norm it does nothing, and x comes through the ring.
template <typename Element, typename Layout>
class NormedX {
  static_assert(kNormThreads == decode::kWarps * 32);
  static_assert(Layout::kRowBytes % 256 == 0, "the first row's swizzle must repeat in each step");

 public:
  __device__ NormedX(const Fused& fused, uint32_t shared) : fused_(fused), shared_(shared) {}

  __device__ int bytes() const { return fused_.ring_offset; }

  // What the ring is to hold of a pass.
  __device__ Work staged(Work pass) const {
    if (is_used()) pass.tokens = 0;
    return pass;
  }

  // Points the slab of the step that begins at column `k` to x.
  template <typename Slab>
  __device__ void point(Slab& slab, int k) const {
    if (is_used()) slab.x_stage = shared_ + 2 * k;
  }

  __device__ void warm_l2() const {
    if (is_used()) norm().warm_l2();
  }

  // As one group of copies, with zeros to the end of the last step.
  __device__ void fetch(const Matrix& x) const {
    if (!is_used()) return;
    norm().copy_row(x.codes.data, fused_.weight_offset);
    norm().copy_weight();
    ptx::commit_copies();
  }

  // `later_groups` of copies, at most 4, have followed that one. The block must meet again before
  // it reads the result.
  __device__ void normalize(int later_groups) const {
    if (!is_used()) return;
    ptx::wait_for_copies<4>(later_groups);
    norm().post(shared_ + fused_.partials_offset);
    __syncthreads();
    norm().scale_in_place(shared_ + fused_.partials_offset);
  }

 private:
  __device__ bool is_used() const { return fused_.ring_offset > 0; }
  __device__ SharedNorm<Element> norm() const {
    return {fused_.norm, shared_ + Layout::offset(0, threadIdx.x * kChunkBytes),
            shared_ + fused_.weight_offset};
  }

  const Fused& fused_;
  uint32_t shared_;
};

// Its place in the kernels that are built without it.
struct PlainX {
  __device__ PlainX(const Fused& /*fused*/, uint32_t /*shared*/) {}
  __device__ static int bytes() { return 0; }
  __device__ static Work staged(const Work& pass) { return pass; }
  template <typename Slab>
  __device__ static void point(Slab& /*slab*/, int /*k*/) {}
  __device__ static void warm_l2() {}
  __device__ static void fetch(const Matrix& /*x*/) {}
  __device__ static void normalize(int /*later_groups*/) {}
};

}  // namespace mxmm::cuda
