// Rounding with error feedback. A row's columns are rounded one after another, each towards a
// target that makes up for the errors of those before it:
//
//   target[k] = weight[k] + sum over j < k of (weight[j] - rounded[j]) * feedback[j][k]
//   loss      = sum over k of importance[k] * (target[k] - rounded[k])^2
//
// Every scale that a block might get is tried through that whole loop, and the least loss wins. As
// in recipes.h each operation is rounded on its own, so host and device give the same results.
#pragma once

#include "formats/search.h"

namespace mxmm {

constexpr int kMaxPanel = 128;  // columns

// Some columns of a weight, in the order of their rounding. All is contiguous, with a line for each
// column, so that neighbouring rows are neighbours in memory.
struct Panel {
  Format format;
  Recipe recipe;
  int columns;
  int64_t rows;
  const float* weights;     // [columns, rows]
  const float* targets;     // [columns, rows], with the errors of earlier panels fed back
  const float* feedback;    // [columns, columns], read above the diagonal
  const float* importance;  // [columns]
  const float* global;      // [rows]
  float* errors;            // [columns, rows], weight - rounded
  uint8_t* codes;           // [columns, rows], one in each byte
  uint8_t* scales;          // [columns / block, rows], if the format has them
};

// fp32 block scales are settled beforehand, and come in as global scales of a format without any.
template <typename F>
constexpr bool kHasFeedback = !F::kDense && F::Scale::kBits <= 8;

// The columns that are rounded at one go.
template <typename F>
constexpr int kGroup = F::kHasScales ? F::kBlock : 16;

// The scales that are tried, and how many of them lie below the usual one.
template <typename F>
constexpr int kTrials = !F::kHasScales ? 1
                        : kIsMx<F>     ? 3
                                       : 16;
template <typename F>
constexpr int kTrialsBelow = kIsMx<F> ? 1 : 6;

// A group of columns in some rows. The CPU vectorises over the rows, and a GPU thread has one.
template <typename F, int Rows>
struct Group {
  using Element = typename F::Element;
  static constexpr int kSize = kGroup<F>;
  using Values = float[kSize][Rows];

  // At the group's first row and column. Volatile, or nvcc would hold all of it in registers from
  // one sweep to the next, and spill them.
  const volatile float* feedback;
  int stride;
  const float* importance;
  Values weights;
  Values targets;
  float global[Rows];
  float amax[Rows];

  // Sets `amax` to the greatest target, were no column of the group to be rounded.
  MXMM_INLINE void measure() {
    for (int r = 0; r < Rows; ++r) amax[r] = 0;
    sweep([&](int, int r, float target) {
      amax[r] = larger_magnitude(amax[r], target);
      return target;
    });
  }

  // The stored bits of a scale to try. The first is the recipe's, and only kMse has others.
  MXMM_INLINE uint32_t scale_to_try(int r, int trial, Recipe recipe) const {
    if constexpr (F::kHasScales) {
      const float demand = scale_demand<F>(amax[r], global[r]);
      if (recipe != Recipe::kMse || !is_finite(demand)) return scale_code<F>(demand, recipe);
      const int offset = trial <= kTrialsBelow<F> ? -trial : trial - kTrialsBelow<F>;
      const int code = static_cast<int>(scale_code<F>(demand, Recipe::kFloor)) + offset;
      constexpr int kLeast = kIsMx<F> ? 0 : 1;
      constexpr int kMost = F::Scale::kNanCode - 1;
      return code < kLeast ? kLeast : code > kMost ? kMost : code;
    } else {
      return 0;
    }
  }

  // Rounds the group under these scales. `keep(j, r, value, error)` is given each code's value.
  // Losses compare only with those of the same row and group.
  template <typename Keep>
  MXMM_INLINE void round(const uint32_t (&scales)[Rows], float (&losses)[Rows],
                         const Keep& keep) const {
    float steps[Rows];
    float reciprocals[Rows];
    float normalisers[Rows];
    for (int r = 0; r < Rows; ++r) {
      steps[r] = global[r];
      if constexpr (F::kHasScales) steps[r] = divisor_for<F>(scales[r], global[r]);
      reciprocals[r] = 1 / steps[r];
      normalisers[r] = normaliser_for(amax[r]);
      losses[r] = 0;
    }
    sweep([&](int j, int r, float target) {
      const float magnitude = nearest_value<Element>(
          rounded_product(bit_cast<float>(magnitude_bits(target)), reciprocals[r]));
      const auto value =
          bit_cast<float>(bit_cast<uint32_t>(magnitude) | (bit_cast<uint32_t>(target) & 1U << 31));
      const float rounded = rounded_product(value, steps[r]);
      const float miss = rounded_product(target - rounded, normalisers[r]);
      losses[r] += rounded_product(rounded_product(miss, miss), importance[j]);
      keep(j, r, value, weights[j][r] - rounded);
      return rounded;
    });
  }

 private:
  // `rounded(j, r, target)` gives what column j of row r becomes.
  template <typename Rounded>
  MXMM_INLINE void sweep(const Rounded& rounded) const {
    Values errors;
    MXMM_OVER_BLOCK
    for (int k = 0; k < kSize; ++k) {
      float target[Rows];
      for (int r = 0; r < Rows; ++r) target[r] = targets[k][r];
      MXMM_OVER_BLOCK
      for (int j = 0; j < k; ++j) {
        const float share = feedback[j * stride + k];
        for (int r = 0; r < Rows; ++r) target[r] += rounded_product(errors[j][r], share);
      }
      for (int r = 0; r < Rows; ++r) errors[k][r] = weights[k][r] - rounded(k, r, target[r]);
    }
  }
};

}  // namespace mxmm
