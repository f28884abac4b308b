#include "ops/cpu_linear.h"

#include <atomic>

#include "cpu/instruction_set.h"
#include "cpu/linear.h"
#include "ops/context.h"
#include "ops/python.h"

namespace mxmm::ops {

const char* announced_instruction_set() {
  static std::atomic<bool> announced = false;
  const cpu::InstructionSet& set = cpu::instruction_set();
  if (!set.finding.empty() && !announced.exchange(true)) {
    warn(std::string("mxmm uses its ") + set.name +
         " code on this CPU, because faster code failed its check: " + set.finding +
         ". Please report this, with the version of the compiler that built mxmm");
  }
  return set.name;
}

void multiply_on_cpu(const LinearParams& params, bool invariant) {
  announced_instruction_set();
  cpu::linear(params, cpu_threads(), invariant);
}

}  // namespace mxmm::ops
