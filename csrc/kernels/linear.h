// The launchers of the matmul kernels. Each takes a plan that can run its problem, and `params`
// with x in the format that the plan reads.
#pragma once

#include <type_traits>

#include "kernels/runtime.h"
#include "plan/fusion.h"
#include "plan/params.h"
#include "plan/plan.h"

namespace mxmm::cuda {

// `workspace` has hopper::workspace_bytes. The plan must take all that `fusion` asks for.
void linear(const Queue& queue, const LinearParams& params, const Problem& problem,
            const Plan& plan, void* workspace, const Fusion& fusion = {});

// Copies the block scales of `from` to those of `to`, whose rows are contiguous. From fp8_block to
// fp8_group, each row gets its block's.
void copy_scales(const Queue& queue, const Matrix& from, const Matrix& to, bool overlap);

// Copies codes of any layout to `to`, whose rows are whole chunks with no gaps, and end in zeros.
void copy_codes(const Queue& queue, const Matrix& from, const View& to, bool overlap);

void launch_general(const Queue& queue, const LinearParams& params, const Problem& problem,
                    const Plan& plan);
void launch_few_rows(const Queue& queue, const LinearParams& params, bool overlap);
void launch_decode_row(const Queue& queue, const LinearParams& params, const Problem& problem,
                       const Plan& plan, const Fusion& fusion);

void launch_transposed(const Queue& queue, const LinearParams& params, const Problem& problem,
                       const Plan& plan);
void launch_fp8_tile(const Queue& queue, const LinearParams& params, const Problem& problem,
                     const Plan& plan);

// The format whose kernels serve weights in W; see ScaleRows.
template <typename W>
using KernelFormat = std::conditional_t<std::is_same_v<W, Fp8Block>, Fp8Group, W>;

// The decode and tile kernels of one weight format; see kernels/instances.
template <typename W>
void launch_mma(const Queue& queue, const LinearParams& params, const Problem& problem,
                const Plan& plan, const Fusion& fusion);

}  // namespace mxmm::cuda
