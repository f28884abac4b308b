// Cuts the output into tiles and hands them to threads.
#include "cpu/linear.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <memory>
#include <new>
#include <vector>

#include "cpu/instruction_set.h"

namespace mxmm::cpu {
namespace {

// Both measured on Zen 3.
constexpr int kMaxRowsForDot = 12;
constexpr double kProductsPerThread = 1 << 16;  // less work isn't worth waking a thread for

// The size of the pieces when `extent` is cut evenly into about `pieces`.
int piece_size(int64_t extent, int64_t pieces, int64_t multiple) {
  return static_cast<int>(ceil_div(ceil_div(extent, pieces), multiple) * multiple);
}

// A method, the most rows and columns of its tiles, and what each is a multiple of.
struct Limits {
  Method method;
  int rows;
  int row_multiple;
  int columns;
  int column_multiple;
};

Limits limits_of(const LinearParams& params, bool invariant) {
  if (params.transposed) {
    return {Method::kAcross, kAcrossRows, kRowMultiple, kAcrossColumns, kAcrossMultiple};
  }
  // The dot method's order follows the number of rows in a tile, and it gives up for large values.
  if (params.out.rows <= kMaxRowsForDot && !invariant)
    return {Method::kDot, kDotRows, kDotRows, kDotColumns, 1};
  return {Method::kPanel, kPanelRows, kRowMultiple, kPanelColumns, kColumnMultiple};
}

class Tiling {
 public:
  Tiling(const Matrix& out, const Limits& limits, int workers) : out_(out), method_(limits.method) {
    rows_ = piece_size(out.rows, ceil_div<int64_t>(out.rows, limits.rows), limits.row_multiple);
    row_tiles_ = ceil_div<int64_t>(out.rows, rows_);
    // Every tile decodes its rows of x anew, so tiles are as wide as an even load allows.
    const auto fewest = ceil_div<int64_t>(out.columns, limits.columns);
    const auto per_round = ceil_div<int64_t>(workers, out.batches * row_tiles_);
    columns_ =
        piece_size(out.columns, ceil_div(fewest, per_round) * per_round, limits.column_multiple);
    column_tiles_ = ceil_div<int64_t>(out.columns, columns_);
  }

  int64_t count() const { return out_.batches * column_tiles_ * row_tiles_; }

  // Consecutive tiles share their weights.
  Tile operator[](int64_t index) const {
    const int64_t row = index % row_tiles_ * rows_;
    const int64_t column = index / row_tiles_ % column_tiles_ * columns_;
    return {method_,
            index / row_tiles_ / column_tiles_,
            row,
            column,
            static_cast<int>(std::min<int64_t>(rows_, out_.rows - row)),
            static_cast<int>(std::min<int64_t>(columns_, out_.columns - column))};
  }

 private:
  Matrix out_;
  Method method_;
  int rows_;
  int columns_;
  int64_t row_tiles_;
  int64_t column_tiles_;
};

// The products that grouped params stand for, without the empty ones. Rows past them are zeroed.
std::vector<LinearParams> split_groups(const LinearParams& params) {
  std::vector<LinearParams> groups;
  int64_t begin = 0;
  for (int64_t batch = 0; batch < params.w.batches; ++batch) {
    const uint8_t* offset = params.offsets.data + batch * params.offsets.column_stride;
    const auto end =
        std::clamp<int64_t>(*reinterpret_cast<const int32_t*>(offset), begin, params.x.rows);
    if (end == begin) continue;
    LinearParams& group = groups.emplace_back(params);
    group.offsets = {};
    group.w.batches = 1;
    group.x.rows = group.out.rows = end - begin;
    for (View* view : {&group.x.codes, &group.x.scales, &group.x.global_scale, &group.out.codes}) {
      if (view->data) view->data = view->row(0, begin);
    }
    for (View* view : {&group.w.codes, &group.w.scales, &group.w.global_scale, &group.bias.codes}) {
      if (view->data) view->data = view->row(batch, 0);
    }
    begin = end;
  }
  std::fill(params.out.codes.row(0, begin), params.out.codes.row(0, params.out.rows), 0);
  return groups;
}

double work_of(const LinearParams& params) {
  const Matrix& out = params.out;
  return static_cast<double>(out.batches * out.rows * out.columns) *
         static_cast<double>(params.k() + 1);
}

// All the products share one queue of tiles, so many small ones wake the threads only once.
void run(const std::vector<LinearParams>& products, const Threads& threads, bool invariant) {
  double work = 0;
  for (const LinearParams& params : products) work += work_of(params);
  if (work == 0) return;
  const auto workers =
      static_cast<int>(std::clamp<double>(work / kProductsPerThread, 1, threads.count));
  std::vector<Tiling> tilings;
  int64_t count = 0;
  for (const LinearParams& params : products) {
    const auto share = static_cast<int>(std::ceil(work_of(params) / work * workers));
    count += tilings.emplace_back(params.out, limits_of(params, invariant), share).count();
  }
  TileKernel* const kernel = instruction_set().kernel;

  // Threads take tiles as they become free, so a slow or busy core holds nobody up.
  std::atomic<int64_t> next{0};
  threads.run(std::min<int64_t>(workers, count), 1, [&](int64_t, int64_t) {
    const std::unique_ptr<Workspace> workspace(new (std::nothrow) Workspace);
    if (!workspace) return;
    size_t product = 0;
    int64_t first = 0;  // that product's first tile
    for (int64_t index = next++; index < count; index = next++) {
      while (index - first >= tilings[product].count()) first += tilings[product++].count();
      kernel(products[product], tilings[product][index - first], *workspace);
    }
  });
  if (next < count) throw std::bad_alloc();  // no thread got a workspace
}

}  // namespace

void linear(const LinearParams& params, const Threads& threads, bool invariant) {
  run(params.grouped() ? split_groups(params) : std::vector{params}, threads, invariant);
}

}  // namespace mxmm::cpu
