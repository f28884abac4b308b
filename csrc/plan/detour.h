// A detour rewrites the operands of a product that no kernel takes well, slice by slice, and hands
// the slices to ordinary products. Those are planned in their turn, and may take detours too.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "plan/plan.h"

namespace mxmm {

// The most that one workspace of a detour holds, unless kSliceUnit rows of it need more.
constexpr int64_t kWorkspaceBytes = int64_t{64} << 20;
// Slices begin at multiples of this, and so with a block of scales and at an aligned output.
constexpr int64_t kSliceUnit = 128;

enum class Way : uint8_t {
  kSlices,  // as it is, so that the kernel's copy of unaligned rows stays small
  kExpand,  // w as dense values of x's type
  kHalves,  // the operand that fp16 lacks the range for as fp16, under a power of two
  kFold,    // w as FP8 under a power of two for each row, for an x that the op quantises
  kPlanes,  // what bf16 doesn't hold as three bf16 planes, each multiplied on its own
  kSwap,    // x as the weight, whose fp32 scales the kernels do apply; the result is transposed
  kTorch,   // two dense operands to torch's matmul
};
constexpr int kWayCount = 7;

struct Detour {
  Way way = Way::kSlices;
  // The extent of a slice. Groups are never parted.
  int64_t batches = 1;
  int64_t tokens = kSliceUnit;
  int64_t outputs = kSliceUnit;
  bool by_torch = false;  // whether the slices' products, being dense, take Way::kTorch
};

// What Way::kPlanes makes of each operand: 1 or 3.
int planes_of_x(const Problem& problem);
int planes_of_w(const Problem& problem);

// Whether it is x that Way::kHalves rewrites, and not w.
bool halves_x(const Problem& problem);

// The ordinary product of a detour's first slice.
Problem slice_problem(const Problem& problem, const Detour& detour);

// With the largest slices that fit the workspaces, as even as they can be.
Detour sized(const Problem& problem, Way way, bool by_torch = false);

// Why the detour cannot be taken, or null if it can.
const char* obstacle(const Problem& problem, const Device& device, const Detour& detour);

// The detour that is faster than `plan`, which choose() gave, if there is one.
std::optional<Detour> choose_detour(const Problem& problem, const Device& device, const Plan& plan);
// That of a slice's product.
std::optional<Detour> next_detour(const Detour& outer, const Problem& slice, const Device& device,
                                  const Plan& plan);

// Each way that can be taken, in small slices, for tests.
std::vector<Detour> every_detour(const Problem& problem, const Device& device);

// The kernel that does the multiplying, and then the steps that lead to it.
std::string describe(const Problem& problem, const Device& device, const Detour& detour);

// Detours cross the op boundary in a plan's place, as 5 integers in the order of the struct.
constexpr size_t kDetourIntegers = 5;
std::vector<int64_t> to_integers(const Detour& detour);
Detour detour_from_integers(const std::vector<int64_t>& integers);

}  // namespace mxmm
