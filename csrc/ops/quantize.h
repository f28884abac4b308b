// The quantising that the product op does, to its input and to its output.
#pragma once

#include "formats/recipes.h"
#include "ops/operand.h"

namespace mxmm::ops {

// The one that mxmm.quantize uses unless told otherwise.
constexpr Recipe default_recipe(Format format) {
  const bool mx = visit(format, [](auto traits) { return kIsMx<decltype(traits)>; });
  return mx ? Recipe::kEven : Recipe::kAmax;
}

// A block of fp8_block that holds one row is a block of fp8_group.
constexpr Format row_format(Format format) {
  return format == Format::kFp8Block ? Format::kFp8Group : format;
}

// A dense x with each row quantised on its own, in `row_format(format)`.
Operand quantized_by_row(const Tensor& x, Format format);

}  // namespace mxmm::ops
