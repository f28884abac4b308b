// What ops tell Python directly, because torch's stable ABI cannot carry it. Each takes the GIL, so
// no other thread may be waiting for the caller.
#pragma once

#include <cstdint>
#include <string>

namespace mxmm::ops {

// A RuntimeWarning. torch would only print an op's warning, where Python's filters cannot reach it.
void warn(const std::string& message);

[[noreturn]] void raise_out_of_memory(const std::string& message);

// Asks torch for that much on a device such as "cuda:0", and raises what torch raises. Returns if
// there is room after all.
void raise_unless_it_fits(int64_t bytes, const std::string& device);

}  // namespace mxmm::ops
