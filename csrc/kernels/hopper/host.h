// The parts of a Hopper launch that don't depend on the kernel's instance.
#pragma once

#include "kernels/hopper/pipeline.cuh"
#include "kernels/hopper/row_order.cuh"
#include "kernels/runtime.h"
#include "plan/hopper.h"

namespace mxmm::hopper {

struct Job {
  const LinearParams& params;
  const Fusion& fusion;
  Shape shape;
  Layout layout;
  Deal deal;
  int planes;
  bool overlap;
  bool keeps_sums;
  bool invariant;
  void* partial_sums;
  const uint8_t* largest_scales;
};

// False if no kernel was built for the job; see instances.
template <typename W>
bool launch_format(const cuda::Queue& queue, const Job& job);

Arguments make_arguments(const Job& job, int box_row_bytes, int box_rows);

// Returns x as it then lies in the workspace, with whole stages of columns.
Matrix reorder(const cuda::Queue& queue, const Matrix& x, int planes, const Shape& shape,
               uint8_t* workspace, bool overlap);

// Adds the shared tiles' partial sums in the order of K, and finishes their outputs.
void sum_partials(const cuda::Queue& queue, const Arguments& args, const Shape& shape,
                  RowOrder order, bool overlap);

}  // namespace mxmm::hopper
