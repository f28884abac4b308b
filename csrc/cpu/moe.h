// The steps round the two products of an expert layer. Outputs are contiguous.
#pragma once

#include "cpu/parallel.h"
#include "formats/routes.h"

namespace mxmm::cpu {

void sort_routes(const Routes& routes, const Matrix& x, const SortedRoutes& out,
                 const Threads& threads);

void gate(const Matrix& in, Gating kind, const Matrix& out, const Threads& threads);

void sum_routes(const RouteSum& sum, const Matrix& out, const Threads& threads);

}  // namespace mxmm::cpu
