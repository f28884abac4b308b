// How ops allocate, and how running out of memory becomes torch.OutOfMemoryError.
#pragma once

#include <torch/csrc/stable/library.h>

#include <functional>
#include <new>
#include <optional>
#include <utility>

#include "kernels/runtime.h"
#include "ops/operand.h"
#include "ops/python.h"

namespace mxmm::ops {

// Uninitialised, on the device of `like` and by default of its dtype.
Tensor new_tensor(const Tensor& like, Shape shape, std::optional<ScalarType> dtype = {});

Tensor contiguous_copy(const Tensor& tensor);

// Returns whether a call of torch's C interface succeeded, and keeps torch from printing if not.
bool quietly(const std::function<bool()>& attempt);

// An op, with the failures of allocators other than torch's reported in the same way.
template <auto Op>
struct Reporting;

template <typename Result, typename... Args, Result (*Op)(Args...)>
struct Reporting<Op> {
  static Result call(Args... args) {
    try {
      return Op(std::forward<Args>(args)...);
    } catch (const cuda::OutOfMemory& error) {
      raise_out_of_memory(error.what());
    } catch (const std::bad_alloc&) {
      raise_out_of_memory("CPU out of memory. mxmm could not allocate its scratch space");
    }
  }
};

#define MXMM_BOX(op) TORCH_BOX(&Reporting<&(op)>::call)

}  // namespace mxmm::ops
