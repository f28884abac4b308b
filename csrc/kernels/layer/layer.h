// The kernels round a layer's products. Inputs have any strides and alignment, and
// outputs are contiguous. All may start before their predecessor ends, and let their successor
// start early.
#pragma once

#include "formats/activation.h"
#include "formats/norm.h"
#include "formats/routes.h"
#include "kernels/runtime.h"

namespace mxmm::cuda {

// The 32-bit words of workspace that sort_routes needs.
int64_t sort_workspace(const Routes& routes);

void sort_routes(const Queue& queue, const Routes& routes, const Matrix& x, const SortedRoutes& out,
                 uint32_t* workspace);

void rms_norm(const Queue& queue, const Matrix& x, const Norm& norm, const Matrix& out);

void activate(const Queue& queue, const Matrix& in, const Activation& activation,
              const Matrix& out);

void sum_routes(const Queue& queue, const RouteSum& sum, const Matrix& out);

}  // namespace mxmm::cuda
