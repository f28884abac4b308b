// Which of the compiled kernels the CPU back end uses.
#pragma once

#include <string>

#include "cpu/tile.h"

namespace mxmm::cpu {

struct InstructionSet {
  const char* name;  // "avx512", "avx2" or "portable"
  TileKernel* kernel;
  std::string finding;  // for people: which wider sets were wrong, and where; empty if none was
};

// The widest that the processor has, that ATEN_CPU_CAPABILITY allows, and that agrees with the
// portable one. The first call runs that check.
const InstructionSet& instruction_set();

}  // namespace mxmm::cpu
