// The activations between a layer's two products, one value at a time, for host and device.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "formats/matrix.h"

namespace mxmm {

// Saved programs hold the values of both enums, so a new one goes last.
enum class Function : uint8_t { kSilu, kGelu, kGeluTanh, kRelu, kRelu2 };
constexpr int kFunctionCount = 5;

// Which of a row's values they are.
enum class Gates : uint8_t { kFirst, kEven, kAll };
constexpr int kGatesCount = 3;

// min(function(min(gate, gate_limit)), value_limit) * (clamp(up, up_limit) + up_offset). Where all
// values are gates, `up` is 1.
struct Activation {
  Function function = Function::kSilu;
  Gates gates = Gates::kFirst;
  float slope = 1;
  float gate_limit = INFINITY;
  float value_limit = INFINITY;
  float up_limit = INFINITY;
  float up_offset = -0.0F;  // +0 would change an up of -0

  // The inputs for each value.
  MXMM_INLINE int inputs_log2() const { return gates == Gates::kAll ? 0 : 1; }

  // F must be `function`. NaN passes through the clamps.
  template <Function F>
  MXMM_INLINE float of(float gate, float up) const {
    const float value = at_most(curve<F>(at_most(gate, gate_limit)), value_limit);
    return value * ((up < -up_limit ? -up_limit : at_most(up, up_limit)) + up_offset);
  }

  // Calls `visitor` with `function` as a constant.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <int First = 0, typename Visitor>
  MXMM_INLINE auto visit(const Visitor& visitor) const {
    using Constant = std::integral_constant<Function, static_cast<Function>(First)>;
    if constexpr (First + 1 < kFunctionCount) {
      if (function != Constant::value) return visit<First + 1>(visitor);
    }
    return visitor(Constant{});
  }

  MXMM_INLINE float operator()(float gate, float up) const {
    return visit([&](auto f) { return of<decltype(f)::value>(gate, up); });
  }

  template <typename Type>
  MXMM_INLINE float at(const Matrix& in, int64_t row, int64_t column) const {
    const auto value = [&](int64_t index) {
      return load<Type>(in.codes.row(0, row), in.codes.column_stride, index);
    };
    const bool alternate = gates == Gates::kEven;
    const int64_t gate = alternate ? 2 * column : column;
    return (*this)(value(gate),
                   gates == Gates::kAll ? 1 : value(gate + (alternate ? 1 : in.columns / 2)));
  }

 private:
  MXMM_INLINE static float at_most(float value, float limit) {
    return value > limit ? limit : value;
  }

  MXMM_INLINE static float times_sigmoid(float value, float argument) {
#ifdef __CUDA_ARCH__
    return __fdividef(value, 1 + expf(-argument));
#else
    return value / (1 + std::exp(-argument));
#endif
  }

  // Both GELUs are in forms that subtract nothing, and so keep their digits far below zero.
  template <Function F>
  MXMM_INLINE float curve(float g) const {
    if constexpr (F == Function::kSilu) {
      return times_sigmoid(g, slope * g);
    } else if constexpr (F == Function::kGelu) {
      return 0.5F * g * erfcf(-0.70710678F * g);
    } else if constexpr (F == Function::kGeluTanh) {
      return times_sigmoid(g, g * fmaf(0.071354816F, g * g, 1.5957691F));
    } else {
      const float positive = g < 0 ? 0 : g;
      return F == Function::kRelu2 ? positive * positive : positive;
    }
  }
};

}  // namespace mxmm
