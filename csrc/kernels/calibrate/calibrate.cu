// Rounds a panel with error feedback. A block takes 32 rows, one for each lane, and walks through
// the panel's groups. Each warp tries one scale on the group, the thread with a row's least loss
// writes its codes, and then the warps share out the later columns to feed the errors into.
#include "kernels/calibrate/calibrate.h"

#include "kernels/launch.cuh"

namespace mxmm::cuda {
namespace {

constexpr int kRows = 32;

template <typename F>
constexpr int kWarps = kTrials<F> < 4 ? 4 : kTrials<F>;

template <typename F>
__global__ void __launch_bounds__(kRows* kWarps<F>) round_strips(const Panel panel) {
  constexpr int kSize = kGroup<F>;
  __shared__ float targets[kMaxPanel][kRows];
  __shared__ float feedback[kSize][kMaxPanel];  // the group's lines
  __shared__ float errors[kSize][kRows];
  __shared__ float losses[kTrials<F>][kRows];
  const int lane = threadIdx.x % kRows;
  const int warp = threadIdx.x / kRows;
  const int trials = panel.recipe == Recipe::kMse ? kTrials<F> : 1;
  // Lanes past the end repeat the last row, and write nothing.
  const int64_t own_row = int64_t{blockIdx.x} * kRows + lane;
  const bool is_live = own_row < panel.rows;
  const int64_t row = is_live ? own_row : panel.rows - 1;
  const auto at = [&](int line) { return line * panel.rows + row; };

  for (int k = warp; k < panel.columns; k += kWarps<F>) targets[k][lane] = panel.targets[at(k)];
  Group<F, 1> group;
  group.stride = kMaxPanel;
  group.global[0] = usable_global(panel.global[row]);

  for (int start = 0; start < panel.columns; start += kSize) {
    for (int j = warp; j < kSize; j += kWarps<F>) {
      for (int k = start + lane; k < panel.columns; k += kRows) {
        feedback[j][k] = panel.feedback[(start + j) * panel.columns + k];
      }
    }
    __syncthreads();

    uint32_t scale[1] = {};
    float loss[1];
    if (warp < trials) {
      group.feedback = &feedback[0][start];
      group.importance = panel.importance + start;
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        group.weights[j][0] = panel.weights[at(start + j)];
        group.targets[j][0] = targets[start + j][lane];
      }
      group.measure();
      scale[0] = group.scale_to_try(0, warp, panel.recipe);
      group.round(scale, loss, [](int, int, float, float) {});
      losses[warp][lane] = loss[0];
    }
    __syncthreads();

    int best = 0;
    for (int trial = 1; trial < trials; ++trial) {
      if (losses[trial][lane] < losses[best][lane]) best = trial;
    }
    if (warp == best) {
      group.round(scale, loss, [&](int j, int, float value, float error) {
        errors[j][lane] = error;
        if (is_live) {
          panel.codes[at(start + j)] = F::Element::encode(value);
          panel.errors[at(start + j)] = error;
        }
      });
      if (F::kHasScales && is_live) panel.scales[at(start / kSize)] = scale[0];
    }
    __syncthreads();

    for (int k = start + kSize + warp; k < panel.columns; k += kWarps<F>) {
      float target = targets[k][lane];
#pragma unroll
      for (int j = 0; j < kSize; ++j) target += rounded_product(errors[j][lane], feedback[j][k]);
      targets[k][lane] = target;
    }
    __syncthreads();  // before the next group's feedback replaces this one's
  }
}

}  // namespace

void round_panel(const Queue& queue, const Panel& panel) {
  visit(panel.format, [&](auto traits) {
    using F = decltype(traits);
    if constexpr (kHasFeedback<F>) {
      launch<round_strips<F>>(queue, {ceil_div<int64_t>(panel.rows, kRows), kRows * kWarps<F>},
                              panel);
    }
  });
}

}  // namespace mxmm::cuda
