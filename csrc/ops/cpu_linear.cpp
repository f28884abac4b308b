#include "ops/cpu_linear.h"

#include <atomic>

#include "cpu/instruction_set.h"
#include "cpu/linear.h"
#include "cpu/quantize.h"
#include "ops/context.h"
#include "ops/memory.h"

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

void run_on_cpu(LinearParams params, const Tensor& like, Fp8Activations fp8,
                Invariance invariance) {
  announced_instruction_set();
  const cpu::Threads threads = cpu_threads();
  const bool invariant = invariance != Invariance::kNone;
  if (!fp8.wanted || fp8.only_if_faster) {
    cpu::linear(params, threads, invariant);
    return;
  }
  const Matrix x = params.x;
  const Tensor codes = new_tensor(like, {x.batches, x.rows, x.columns}, ScalarType::Byte);
  const Tensor scales = new_tensor(like, {x.batches, x.rows, 1}, ScalarType::Float);
  params.x = checked_matrix({"x", Format::kFp8, codes, {}, scales});
  cpu::global_scale(x, global_range(Format::kFp8), true,
                    static_cast<float*>(scales.mutable_data_ptr()), threads);
  cpu::quantize(x, params.x, Recipe::kAmax, threads);
  cpu::linear(params, threads, invariant);
}

}  // namespace mxmm::ops
