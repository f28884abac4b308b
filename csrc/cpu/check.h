#pragma once

#include <optional>
#include <string>

#include "cpu/tile.h"

namespace mxmm::cpu {

// Runs both kernels on small products in every format and by every method, and describes the first
// element in which they differ. It takes some milliseconds.
std::optional<std::string> first_difference(TileKernel* kernel, TileKernel* portable);

}  // namespace mxmm::cpu
