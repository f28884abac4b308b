#include "cpu/instruction_set.h"

#include <cstdlib>
#include <string_view>
#include <utility>
#include <vector>

#include "cpu/check.h"

namespace mxmm::cpu {
namespace {

// Those that can run besides the portable one, from the widest.
std::vector<InstructionSet> candidates() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  const char* setting = std::getenv("ATEN_CPU_CAPABILITY");
  const std::string_view limit = setting ? setting : "";
  if (limit != "default" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (limit != "avx2" && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512bw")) {
      sets.push_back({"avx512", kAvx512Kernel, {}});
    }
    sets.push_back({"avx2", kAvx2Kernel, {}});  // every processor with AVX2 has F16C
  }
#endif
  return sets;
}

InstructionSet choose() {
  std::string finding;
  for (const InstructionSet& set : candidates()) {
    const auto difference = first_difference(set.kernel, kPortableKernel);
    if (!difference) return {set.name, set.kernel, std::move(finding)};
    if (!finding.empty()) finding += "; ";
    finding.append(set.name).append(" is wrong for ").append(*difference);
  }
  return {"portable", kPortableKernel, std::move(finding)};
}

}  // namespace

const InstructionSet& instruction_set() {
  static const InstructionSet set = choose();
  return set;
}

}  // namespace mxmm::cpu
