// The formats, each stated once: value = code x block scale x global scale. Dense tensors are
// formats without scales, so that one description serves every operand.
#pragma once

#include <cstdint>
#include <type_traits>

#include "formats/elements.h"

namespace mxmm {

// A block is BlockRows x Block elements; Block runs along K.
template <typename ElementType, typename ScaleType = NoScale, int Block = 1, int BlockRows = 1>
struct Traits {
  using Element = ElementType;
  using Scale = ScaleType;
  static constexpr int kBlock = Block;
  static constexpr int kBlockRows = BlockRows;
  static constexpr bool kHasScales = Scale::kBits > 0;
  static constexpr bool kDense = Element::kBits >= 16;
};

// X(type, name, traits...). The order gives the ids that ops take, so new formats go last.
#define MXMM_FORMATS(X)                         \
  X(Bf16, "bf16", BF16)                         \
  X(Fp16, "fp16", F16)                          \
  X(Fp32, "fp32", F32)                          \
  X(Nvfp4, "nvfp4", E2M1, E4M3, 16)             \
  X(Mxfp4, "mxfp4", E2M1, E8M0, 32)             \
  X(Mxfp8, "mxfp8", E4M3, E8M0, 32)             \
  X(Fp8, "fp8", E4M3)                           \
  X(Fp8E5m2, "fp8_e5m2", E5M2)                  \
  X(Fp8Block, "fp8_block", E4M3, F32, 128, 128) \
  X(Fp8Group, "fp8_group", E4M3, F32, 128)      \
  X(Mxfp6E2m3, "mxfp6_e2m3", E2M3, E8M0, 32)    \
  X(Mxfp6E3m2, "mxfp6_e3m2", E3M2, E8M0, 32)    \
  X(Mxfp8E5m2, "mxfp8_e5m2", E5M2, E8M0, 32)

enum class Format : uint8_t {
#define MXMM_ENUMERATOR(Type, ...) k##Type,
  MXMM_FORMATS(MXMM_ENUMERATOR)
#undef MXMM_ENUMERATOR
};

#define MXMM_TRAITS(Type, name, ...)               \
  struct Type : Traits<__VA_ARGS__> {              \
    static constexpr Format kId = Format::k##Type; \
    static constexpr const char* kName = name;     \
  };
MXMM_FORMATS(MXMM_TRAITS)
#undef MXMM_TRAITS

// Whether the 16-bit type Element holds every code x block scale of the packed format F, but for
// products outside bf16's range.
template <typename Element, typename F>
constexpr bool kHolds = !std::is_same_v<typename F::Scale, F32> &&
                        (std::is_same_v<Element, BF16> || !std::is_same_v<typename F::Scale, E8M0>);

// Calls `visitor` with the traits of a format known only at run time.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Visitor>
MXMM_INLINE constexpr auto visit(Format format, Visitor&& visitor) {
  switch (format) {
#define MXMM_CASE(Type, ...) \
  case Format::k##Type:      \
    return visitor(Type{});
    MXMM_FORMATS(MXMM_CASE)
#undef MXMM_CASE
  }
  __builtin_unreachable();
}

// The traits as values, for argument checks, the planner and Python.
struct FormatInfo {
  const char* name;
  int code_bits;
  int scale_bits;  // 0 without block scales
  int block;
  int block_rows;

  constexpr bool dense() const { return code_bits >= 16; }
  // Byte scales cover whole blocks only; fp32 scales allow a short last block.
  constexpr int k_multiple() const { return scale_bits == 8 ? block : 1; }
};

template <typename F>
constexpr FormatInfo kInfo{F::kName, F::Element::kBits, F::Scale::kBits, F::kBlock, F::kBlockRows};

constexpr FormatInfo kFormats[] = {
#define MXMM_INFO(Type, ...) kInfo<Type>,
    MXMM_FORMATS(MXMM_INFO)
#undef MXMM_INFO
};
constexpr int kFormatCount = sizeof(kFormats) / sizeof(FormatInfo);

constexpr const FormatInfo& info(Format format) { return kFormats[static_cast<int>(format)]; }

}  // namespace mxmm
