// Decodes a vector of codes. A code never leaves its 32-bit lane:
//
//   words     | c0 c1 .. c7 | c8 c9 .. c15 | ...      (4-bit codes; 8-bit ones make four parts)
//   parts[0]  |     c0      |      c8      | ...
//   parts[1]  |     c1      |      c9      | ...
//
// So a lane lies within one block and takes one scale, and nothing is shuffled back into order.
//
// Four 6-bit codes fill three bytes. Their word repeats the middle one, which leaves two whole
// codes in each half:
//
//   bytes     |  b0  b1   |  b1  b2   |
//   bits      | c0: 0-5   | c2: 4-9   |
//             | c1: 6-11  | c3: 10-15 |
//
// `Simd` is an instruction set. Arithmetic uses the compiler's vector operators; the rest is:
//   kLanes, Floats, Words, Shorts   one register as floats, uint32s and int16s
//   kMicroRows                      rows of the panel kernel's register tile
//   fma(a, b, c)                    a * b + c
//   sum(floats)                     of all lanes
//   widen(bytes)                    kLanes bytes, one in each lane
//   spread(bytes)                   3 kLanes bytes as words of 6-bit codes; reads no more
//   repeat<N>(floats)               floats[lane / N]; may read kLanes floats
//   unpack_f16(words, low, high)    both halves of each word
//   unpack_e2m1(words, parts)       the eight nibbles of each word
//   unpack_fp6<Type>(words, parts)  the four codes of each word
#pragma once

#include "cpu/simd/target.h"

namespace mxmm::cpu {

template <typename Type>
constexpr int kParts = Type::kBits == 6 ? 4 : 32 / Type::kBits;

// What the codes of one vector take in memory.
template <typename Simd, typename Type>
constexpr int kStepBytes = Simd::kLanes * kParts<Type> * Type::kBits / 8;

template <typename Simd>
MXMM_INLINE typename Simd::Floats load_floats(const float* source) {
  typename Simd::Floats floats;
  memcpy(&floats, source, sizeof(floats));
  return floats;
}

template <typename Simd>
MXMM_INLINE typename Simd::Words load_words(const void* source) {
  typename Simd::Words words;
  memcpy(&words, source, sizeof(words));
  return words;
}

template <typename Simd, typename Type>
MXMM_INLINE typename Simd::Words load_codes(const uint8_t* source) {
  if constexpr (Type::kBits == 6) {
    return Simd::spread(source);
  } else {
    return load_words<Simd>(source);
  }
}

template <typename Simd>
MXMM_INLINE void store_floats(float* target, typename Simd::Floats floats) {
  memcpy(target, &floats, sizeof(floats));
}

// The 8-bit codes in the high byte of each half word. They go through fp16, whose conversion takes
// subnormals at full speed.
template <typename Simd, typename Type>
MXMM_INLINE void unpack_high_bytes(typename Simd::Shorts codes, typename Simd::Floats& low,
                                   typename Simd::Floats& high) {
  using Words = typename Simd::Words;
  if constexpr (std::is_same_v<Type, E5M2>) {
    Simd::unpack_f16(Words(codes), low, high);
  } else {
    static_assert(std::is_same_v<Type, E4M3>);
    // The shift copies the sign into fp16's top exponent bit. That bit should be set for NaN alone,
    // the one magnitude whose increment carries into it.
    const auto shifted = Words(codes >> 1);
    Simd::unpack_f16(shifted ^ ((shifted + 0x00800080U) & 0x40004000U), low, high);
    constexpr float kRebias = 1 << (F16::Layout::kBias - E4M3::kBias);
    low *= kRebias;
    high *= kRebias;
  }
}

template <typename Simd, typename Type>
MXMM_INLINE void unpack(typename Simd::Words words, typename Simd::Floats (&parts)[kParts<Type>]) {
  using Floats = typename Simd::Floats;
  using Shorts = typename Simd::Shorts;
  if constexpr (std::is_same_v<Type, E2M1>) {
    Simd::unpack_e2m1(words, parts);
  } else if constexpr (Type::kBits == 6) {
    Simd::template unpack_fp6<Type>(words, parts);
  } else if constexpr (Type::kBits == 8) {
    unpack_high_bytes<Simd, Type>(Shorts(words) << 8, parts[0], parts[2]);
    unpack_high_bytes<Simd, Type>(Shorts(words & 0xff00ff00U), parts[1], parts[3]);
  } else if constexpr (std::is_same_v<Type, F16>) {
    Simd::unpack_f16(words, parts[0], parts[1]);
  } else if constexpr (std::is_same_v<Type, BF16>) {
    parts[0] = Floats(words << 16);
    parts[1] = Floats(words & 0xffff0000U);
  } else {
    static_assert(std::is_same_v<Type, F32>);
    parts[0] = Floats(words);
  }
}

// One scale in the low bits of each lane.
template <typename Simd, typename Scale>
MXMM_INLINE typename Simd::Floats unpack_scales(typename Simd::Words words) {
  using Floats = typename Simd::Floats;
  using Words = typename Simd::Words;
  if constexpr (std::is_same_v<Scale, E8M0>) {
    // The top mantissa bit turns zero into 2^-127, and Inf into NaN.
    const auto special = Words(((words + 1) & 0xfeU) == 0);
    return Floats(words << 23 | (special & 1U << 22));
  } else {
    Floats parts[kParts<Scale>];
    unpack<Simd, Scale>(words, parts);
    return parts[0];
  }
}

// code x block scale for part of a row, in order.
template <typename Simd, typename F>
void decode_row(const Matrix& matrix, int64_t batch, int64_t row, int64_t first, int count,
                float* values) {
  constexpr int kBytes = F::Element::kBits / 8;
  if (!F::kHasScales && matrix.codes.column_stride == kBytes) {  // a loop that compilers vectorise
    const uint8_t* codes = matrix.codes.row(batch, row) + first * kBytes;
    for (int i = 0; i < count; ++i) values[i] = load<typename F::Element>(codes, kBytes, i);
  } else {
    for (int i = 0; i < count; ++i) values[i] = scaled_code<F>(matrix, batch, row, first + i);
  }
}

// Values [first, first + count) of a row, contiguous and followed by zeros up to a multiple of
// `multiple` bytes. They stay where they are if they already are so, else they go to `buffer`.
template <typename Simd, typename Type>
MXMM_INLINE const uint8_t* contiguous(const uint8_t* row, int64_t column_stride, int64_t first,
                                      int count, int multiple, uint8_t* buffer) {
  constexpr int kColumnBytes = sizeof(Storage<Type::kBits>);
  const uint8_t* source = row + first * Type::kBits / (8 * kColumnBytes) * column_stride;
  const int bytes = count * Type::kBits / 8;
  if (column_stride == kColumnBytes && bytes % multiple == 0) return source;
  memset(buffer + (bytes - 1) / multiple * multiple, 0, multiple);
  if (column_stride == kColumnBytes) {
    memcpy(buffer, source, bytes);
  } else {
    for (int i = 0; i < bytes / kColumnBytes; ++i) {
      memcpy(buffer + i * kColumnBytes, source + i * column_stride, kColumnBytes);
    }
  }
  return buffer;
}

// The same values as whole words. `buffer` has room for MaxWords.
template <typename Simd, typename Type, int MaxWords>
MXMM_INLINE const uint8_t* row_words(const uint8_t* row, int64_t column_stride, int64_t first,
                                     int count, uint8_t* buffer) {
  if constexpr (Type::kBits == 6) {
    constexpr int kBytes = kStepBytes<Simd, Type>;
    uint8_t packed[3 * MaxWords];
    const uint8_t* codes = contiguous<Simd, Type>(row, column_stride, first, count, kBytes, packed);
    for (int step = 0; step * Simd::kLanes * kParts<Type> < count; ++step) {
      const auto words = Simd::spread(codes + step * kBytes);
      memcpy(buffer + step * sizeof(words), &words, sizeof(words));
    }
    return buffer;
  } else {
    return contiguous<Simd, Type>(row, column_stride, first, count, 4, buffer);
  }
}

// The block scales of columns [column, column + columns) of a row, at most MaxColumns. `scales` has
// room for a vector more than those.
template <typename Simd, typename F, int MaxColumns, int RowsAhead>
MXMM_INLINE void decode_scales(const Matrix& w, int64_t batch, int64_t row, int64_t column,
                               int columns, float* scales) {
  using Scale = typename F::Scale;
  constexpr int kLanes = Simd::kLanes;
  const View& view = w.scales;
  const uint8_t* source = view.row(batch, row / F::kBlockRows);
  const int64_t first = column / F::kBlock;
  const int count = ceil_div(columns, F::kBlock);
  if constexpr (Scale::kBits == 8) {
    const uint8_t* ahead = view.row(batch, std::min(row + RowsAhead, w.rows - 1)) + first;
    for (int i = 0; i < count + 63; i += 64) __builtin_prefetch(ahead + i);
    uint8_t buffer[ceil_div(MaxColumns / F::kBlock, kLanes) * kLanes];
    const uint8_t* bytes =
        contiguous<Simd, Scale>(source, view.column_stride, first, count, kLanes, buffer);
    for (int i = 0; i < count; i += kLanes) {
      store_floats<Simd>(scales + i, unpack_scales<Simd, Scale>(Simd::widen(bytes + i)));
    }
  } else {
    for (int i = 0; i < count; ++i) scales[i] = load<Scale>(source, view.column_stride, first + i);
  }
}

// Of those scales, the one for each lane of the row's vector of codes number `step`.
template <typename Simd, typename F>
MXMM_INLINE typename Simd::Floats step_scales(const float* scales, size_t step) {
  constexpr int kLanesPerBlock = F::kBlock / kParts<typename F::Element>;
  return Simd::template repeat<kLanesPerBlock>(scales + step * Simd::kLanes / kLanesPerBlock);
}

}  // namespace mxmm::cpu
