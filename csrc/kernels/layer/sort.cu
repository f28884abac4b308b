// Sorts routes by expert and copies each one's row of x to its place, by the method that suits
// their number.
#include "kernels/layer/layer.h"
#include "kernels/layer/sort_few.cuh"
#include "kernels/layer/sort_many.cuh"

namespace mxmm::cuda {
namespace sorting {
namespace {

template <typename Unit>
void launch_sort(const Queue& queue, const Sort& sort, uint32_t* workspace) {
  const Routes& routes = sort.routes;
  const auto offset_blocks = ceil_div<int64_t>(routes.experts, kBlockExperts);
  if (routes.count() <= kFewRoutes) {
    const Grid grid{routes.count() + offset_blocks, kFewThreads, kBlockExperts * sizeof(uint4),
                    true};
    if (grid.blocks > 0) launch<sort_few<Unit>>(queue, grid, sort);
    return;
  }
  const Segments segments(routes, workspace);
  const int64_t windows = routes.experts / kWindow + 1;
  launch<rank_segments>(queue, {windows * segments.count, kThreads, sizeof(Counters), true}, sort,
                        segments);
  const Divisor bundles(ceil_div<uint32_t>(routes.top_k, kWarps));
  const Grid grid{routes.tokens * bundles.value() + offset_blocks, kThreads,
                  kWarps * sizeof(int32_t), true};
  launch<gather_ranked<Unit>>(queue, grid, sort, segments, bundles);
}

}  // namespace
}  // namespace sorting

int64_t sort_workspace(const Routes& routes) {
  if (routes.count() <= sorting::kFewRoutes) return 0;
  return (routes.experts + int64_t{1}) * sorting::Segments(routes, nullptr).count;
}

void sort_routes(const Queue& queue, const Routes& routes, const Matrix& x, const SortedRoutes& out,
                 uint32_t* workspace) {
  sorting::Sort sort{routes, Divisor(routes.top_k), out, x.codes, static_cast<uint32_t>(x.columns)};
  const int bits = info(x.format).code_bits;
  if (has_vector_rows(x, 128 / bits, 16)) {
    sort.units /= 128 / bits;
    sort.x.column_stride = 16;
    sorting::launch_sort<uint4>(queue, sort, workspace);
  } else if (bits == 16) {
    sorting::launch_sort<uint16_t>(queue, sort, workspace);
  } else {
    sorting::launch_sort<uint32_t>(queue, sort, workspace);
  }
}

}  // namespace mxmm::cuda
