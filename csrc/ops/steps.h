// The steps round a layer's products: their checks, and the CPU back end or a kernel. Each is an op
// with a gradient, and a part of the ops in layers.cpp, which have none.
#pragma once

#include <optional>

#include "kernels/quantize/activations.h"
#include "ops/operand.h"

namespace mxmm::ops {

// An Activation crosses the op boundary as the fields of Python's class.
#define MXMM_ACTIVATION \
  "int function, int gates, float slope, float? limit, bool limit_after, float up_offset"

Activation checked_activation(int64_t function, int64_t gates, double slope,
                              std::optional<double> limit, bool limit_after, double up_offset);

// How many values the activation makes of a row of `inputs`.
int64_t checked_outputs(const Activation& activation, int64_t inputs);

// `rows` is x as a matrix.
Norm checked_norm(const Tensor& weight, double eps, const Tensor& x, const Matrix& rows);

// Of a matrix, and of a tensor whose leading dimensions are first joined, in its own handle.
Matrix dense_rows(const Tensor& tensor, const char* name);
Matrix joined_rows(Tensor& tensor, const char* name);

// Writes what a feed's norm or activation makes. `like` is any tensor on the device.
void write_rows(const Tensor& like, const cuda::RowFeed& feed, const Matrix& out);

Routes checked_routes(const Tensor& ids, const Tensor& x, int64_t experts);

// The fields of SortedRoutes, not yet written.
struct Sorted {
  Tensor x, offsets, rows;

  // With no columns, no rows are copied.
  Sorted(const Tensor& like, const Routes& routes, int64_t columns);
  void write(const Routes& routes, Matrix in) const;
};

// Each token's weighted sum, in the dtype of `like`.
Tensor summed_routes(const Tensor& like, const RouteSum& sum);

}  // namespace mxmm::ops
