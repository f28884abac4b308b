#include "cpu/calibrate.h"

#include <algorithm>

namespace mxmm::cpu {
namespace {

constexpr int kRows = 32;  // of one strip

// Sets each row's scale to the trial with the least loss, and the earliest among equals.
template <typename F>
void choose_scales(const Group<F, kRows>& group, Recipe recipe, uint32_t (&best)[kRows]) {
  for (int r = 0; r < kRows; ++r) best[r] = group.scale_to_try(r, 0, recipe);
  if (recipe != Recipe::kMse) return;
  float least[kRows];
  for (int trial = 0; trial < kTrials<F>; ++trial) {
    uint32_t scales[kRows];
    float losses[kRows];
    for (int r = 0; r < kRows; ++r) scales[r] = group.scale_to_try(r, trial, recipe);
    group.round(scales, losses, [](int, int, float, float) {});
    for (int r = 0; r < kRows; ++r) {
      if (trial == 0 || losses[r] < least[r]) {
        least[r] = losses[r];
        best[r] = scales[r];
      }
    }
  }
}

template <typename F>
void round_strip(const Panel& panel, int64_t first_row) {
  constexpr int kSize = kGroup<F>;
  const int rows = static_cast<int>(std::min<int64_t>(kRows, panel.rows - first_row));
  const auto line = [&](auto* data, int index) { return data + index * panel.rows + first_row; };
  float targets[kMaxPanel][kRows] = {};
  for (int k = 0; k < panel.columns; ++k) std::copy_n(line(panel.targets, k), rows, targets[k]);
  Group<F, kRows> group{};
  group.stride = panel.columns;
  for (int r = 0; r < kRows; ++r) {
    group.global[r] = r < rows ? usable_global(panel.global[first_row + r]) : 1;
  }

  for (int start = 0; start < panel.columns; start += kSize) {
    group.feedback = panel.feedback + start * panel.columns + start;
    group.importance = panel.importance + start;
    for (int j = 0; j < kSize; ++j) {
      std::copy_n(line(panel.weights, start + j), rows, group.weights[j]);
      std::copy_n(targets[start + j], kRows, group.targets[j]);
    }
    group.measure();
    uint32_t scales[kRows];
    choose_scales(group, panel.recipe, scales);

    float losses[kRows];
    float errors[kSize][kRows];
    uint32_t codes[kSize][kRows];
    group.round(scales, losses, [&](int j, int r, float value, float error) {
      codes[j][r] = F::Element::encode(value);
      errors[j][r] = error;
    });
    if constexpr (F::kHasScales) std::copy_n(scales, rows, line(panel.scales, start / kSize));
    for (int j = 0; j < kSize; ++j) {
      std::copy_n(codes[j], rows, line(panel.codes, start + j));
      std::copy_n(errors[j], rows, line(panel.errors, start + j));
    }

    for (int k = start + kSize; k < panel.columns; ++k) {
      for (int j = 0; j < kSize; ++j) {
        const float share = panel.feedback[(start + j) * panel.columns + k];
        for (int r = 0; r < kRows; ++r) targets[k][r] += rounded_product(errors[j][r], share);
      }
    }
  }
}

}  // namespace

void round_panel(const Panel& panel, const Threads& threads) {
  visit(panel.format, [&](auto traits) {
    using F = decltype(traits);
    if constexpr (kHasFeedback<F>) {
      threads.run(ceil_div<int64_t>(panel.rows, kRows), 1, [&](int64_t begin, int64_t end) {
        for (int64_t strip = begin; strip < end; ++strip) round_strip<F>(panel, strip * kRows);
      });
    }
  });
}

}  // namespace mxmm::cpu
