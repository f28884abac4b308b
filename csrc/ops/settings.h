// What a caller asks of a product beside its operands, on any device.
#pragma once

#include <cstdint>

namespace mxmm::ops {

// What an output's bits must not depend on: the other rows of x and their number, and with the last
// the number of w's too. Saved programs hold these values.
enum class Invariance : uint8_t { kNone, kRows, kRowsAndColumns };

// What the caller allows to be lost. `wanted` multiplies a dense x as if quantised to fp8 by rows.
struct Fp8Activations {
  bool wanted = false;
  bool only_if_faster = false;
  bool fast_accum = false;
};

}  // namespace mxmm::ops
