#include "cpu/samples.h"

#include <algorithm>
#include <array>
#include <random>
#include <type_traits>

namespace mxmm::cpu {
namespace {

constexpr int kBytes = 256;

uint32_t code_for(Format format, float value) {
  return visit(format, [&](auto traits) { return decltype(traits)::Element::encode(value); });
}

uint32_t scale_for(Format format, float power_of_two) {
  return visit(format, [&](auto traits) -> uint32_t {
    using Scale = typename decltype(traits)::Scale;
    if constexpr (std::is_same_v<Scale, E8M0>) {
      return bit_cast<uint32_t>(power_of_two) >> 23;
    } else if constexpr (Scale::kBits > 0) {
      return Scale::encode(power_of_two);
    } else {
      return 0;
    }
  });
}

// The narrow types' codes come round again. Half of the dense ones have no low bits, as Inf has.
uint32_t nth_code(const FormatInfo& format, uint32_t n) {
  if (!format.dense()) return n % (1U << format.code_bits);
  const int low_bits = format.code_bits - 8;
  return n << low_bits | n % 2 * (n * 0x9e3779b9U >> (32 - low_bits));
}

// Into zeros. Codes form a little-endian bit stream.
void put(const View& view, int bits, int64_t index, uint32_t code) {
  if (bits >= 8) {
    memcpy(view.data + index * view.column_stride, &code, bits / 8);
    return;
  }
  const int64_t bit = index * bits;
  const uint32_t shifted = code << bit % 8;
  view.data[bit / 8 * view.column_stride] |= shifted & 0xff;
  if (shifted > 0xff) view.data[(bit / 8 + 1) * view.column_stride] |= shifted >> 8;
}

void set_code(const Matrix& matrix, int64_t index, uint32_t code) {
  put(matrix.codes, info(matrix.format).code_bits, index, code);
}

void set_scale(const Matrix& matrix, int64_t index, uint32_t code) {
  put(matrix.scales, info(matrix.format).scale_bits, index, code);
}

}  // namespace

Sample::Sample(Format format, int64_t rows, int64_t columns, int64_t step, int spacing) {
  const FormatInfo& traits = info(format);
  const int64_t count = (rows - 1) * step + columns;
  codes_.resize(count * traits.code_bits / 8 * spacing);
  const View codes{codes_.data(), 0, step * traits.code_bits / 8 * spacing,
                   int64_t{ceil_div(traits.code_bits, 8)} * spacing};
  matrix_ = {format, 1, rows, columns, codes, {}, {}};
  if (traits.scale_bits == 0) return;
  const int64_t scale_stride = int64_t{traits.scale_bits} / 8 * spacing;
  const auto blocks = [&](int64_t length) { return ceil_div<int64_t>(length, traits.block); };
  scales_.resize(((rows - 1) * blocks(step) + blocks(columns)) * scale_stride);
  matrix_.scales = {scales_.data(), 0, blocks(step) * scale_stride, scale_stride};
  const uint32_t one = scale_for(format, 1);
  for (size_t i = 0; i < scales_.size() / scale_stride; ++i)
    set_scale(matrix_, static_cast<int64_t>(i), one);
}

// In quarters, a code times its scale is at most 32. No code is zero, so none hides its partner.
// Rows overlap, which saves drawing most of the values.
Sample Sample::ordinary(Format format, int64_t rows, int64_t columns, int spacing) {
  constexpr int64_t kStep = 32;
  constexpr std::array<float, 8> kValues{0.5F, 1, 1.5F, 4, -0.5F, -1, -2, -3};
  constexpr std::array<float, 3> kScales{0.5F, 1, 2};
  std::array<uint32_t, kValues.size()> codes{};
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = code_for(format, kValues[i]);
  std::minstd_rand random(1 + static_cast<int>(format));
  Sample sample(format, rows, columns, kStep, spacing);
  for (int64_t i = 0; i < (rows - 1) * kStep + columns; ++i) {
    set_code(sample.matrix_, i, codes[random() % codes.size()]);
  }
  const auto draw_scale = [&] { return kScales[random() % kScales.size()]; };
  const int64_t scale_stride = sample.matrix_.scales.column_stride;
  for (int64_t i = 0; i * scale_stride < static_cast<int64_t>(sample.scales_.size()); ++i) {
    set_scale(sample.matrix_, i, scale_for(format, draw_scale()));
  }
  sample.global_scales_.resize(rows);
  std::generate(sample.global_scales_.begin(), sample.global_scales_.end(), draw_scale);
  sample.matrix_.global_scale = {reinterpret_cast<uint8_t*>(sample.global_scales_.data()), 0,
                                 sizeof(float), sizeof(float)};
  return sample;
}

// A row is the widest vector of codes, and the term moves through its lanes.
Sample Sample::every_code_in_rows(Format format) {
  const FormatInfo& traits = info(format);
  const int64_t columns = traits.code_bits == 6 ? 64 : 512 / traits.code_bits;
  const int scales = traits.scale_bits == 8 ? kBytes : 0;
  Sample sample(format, kBytes + scales, columns, columns);
  for (int row = 0; row < kBytes + scales; ++row) {
    const int64_t index = row * columns + (37 * row + row / 16) % columns;
    set_code(sample.matrix_, index, row < kBytes ? nth_code(traits, row) : code_for(format, 1));
    if (row >= kBytes) set_scale(sample.matrix_, index / traits.block, row - kBytes);
  }
  return sample;
}

Sample Sample::every_code_in_a_row(Format format) {
  const FormatInfo& traits = info(format);
  const int scales = traits.scale_bits == 8 ? kBytes : 0;
  const int64_t columns = kBytes + int64_t{scales} * traits.block;
  Sample sample(format, 1, columns, columns);
  for (int i = 0; i < kBytes; ++i) set_code(sample.matrix_, i, nth_code(traits, i));
  for (int i = 0; i < scales; ++i) {
    const int64_t index = kBytes + int64_t{i} * traits.block + i % traits.block;
    set_code(sample.matrix_, index, code_for(format, 1));
    set_scale(sample.matrix_, index / traits.block, i);
  }
  return sample;
}

}  // namespace mxmm::cpu
