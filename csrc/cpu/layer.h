// The steps round a layer's products. Outputs are contiguous.
#pragma once

#include "cpu/parallel.h"
#include "formats/activation.h"
#include "formats/norm.h"
#include "formats/routes.h"

namespace mxmm::cpu {

void rms_norm(const Matrix& x, const Norm& norm, const Matrix& out, const Threads& threads);

void activate(const Matrix& in, const Activation& activation, const Matrix& out,
              const Threads& threads);

void sort_routes(const Routes& routes, const Matrix& x, const SortedRoutes& out,
                 const Threads& threads);

void sum_routes(const RouteSum& sum, const Matrix& out, const Threads& threads);

}  // namespace mxmm::cpu
