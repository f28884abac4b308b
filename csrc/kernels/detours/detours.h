// The kernels on either side of a detour's products; see plan/detour.h. Each may start before its
// predecessor ends, and lets its successor start early.
#pragma once

#include <cstdint>

#include "kernels/runtime.h"
#include "plan/params.h"

namespace mxmm::cuda {

// A value is its first plane, plus its second over 2^7, plus its third over 2^16. Lifted like that,
// the planes of fp32's subnormals fit bf16 too, and no plane of a normal number exceeds the first.
constexpr float kSecondPlaneLift = 0x1p7F;
constexpr float kThirdPlaneLift = 0x1p9F;  // over the second

// Of `Rewrite::largest`.
constexpr int kLargestParts = 256;

enum class Rewriting : uint8_t {
  kValues,  // code x block scale, in 16 bits
  kPlanes,  // the same in three bf16 planes
  kHalves,  // the same in fp16, over the power of two that takes the largest scale to fp16's top
};

struct Rewrite {
  Rewriting how;
  Matrix from;  // in any format and with any strides
  // Its rows are aligned, and are padded with zeros to a multiple of 8 columns. kHalves writes its
  // global scale, as its power of two times that of `from`.
  Matrix to;
  bool with_row_scales = false;  // the global scale goes into the values instead
  View column_scales = {};       // fp32 factors, that of column k at row(batch, k)
  int64_t plane_stride = 0;
  // kHalves sets a byte for each row to whether fp16 lost more of a value than `tolerance` of it.
  uint8_t* inexact = nullptr;
  float tolerance = 0;
  // Scratch, which makes kHalves take one power of two for all rows and batches.
  float* largest = nullptr;
};

void rewrite(const Queue& queue, const Rewrite& job);

// Writes code x block scale as FP8, with the values that hopper/operands/folding.cuh gives, and a
// global scale for each row. `largest` has the largest scale byte of each; see quantize_rows.
void fold(const Queue& queue, const Matrix& from, const View& largest, const Matrix& to);

// The sums of a slice's products, in rows that are aligned and padded to a multiple of 8.
struct SliceSums {
  Format format;
  View values;  // a token has a row for each plane of x, and an output is a column
  int x_planes = 1;
  int w_planes = 1;
  int64_t w_plane_stride = 0;
  bool transposed = false;  // an output is a row, and a token a column
  bool is_final = false;    // they have the output's format, and the epilogue would change none
};

// Adds the planes up and applies the epilogue of `params`, whose output is dense.
void finish(const Queue& queue, const SliceSums& sums, const LinearParams& params);

// The ends of the groups of `params`, counted from `first_token` and in `planes` rows a token.
void shift_offsets(const Queue& queue, const LinearParams& params, int64_t first_token, int planes,
                   int32_t* to);

// Bytes on the device, from an aligned address on.
struct Flags {
  const uint8_t* bytes = nullptr;
  int64_t count = 0;
};

// Runs the general kernel if any of the flags is set, and otherwise leaves the output alone.
void multiply_if_flagged(const Queue& queue, const LinearParams& params, const Flags& flags);

}  // namespace mxmm::cuda
