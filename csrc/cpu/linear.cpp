// Chooses the instruction set, cuts the output into tiles and hands them to threads.
#include "cpu/linear.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>
#include <string_view>

#include "cpu/tile.h"

namespace mxmm::cpu {
namespace {

// Both measured on Zen 3.
constexpr int kMaxRowsForDot = 12;
constexpr double kProductsPerThread = 1 << 16;  // less work isn't worth waking a thread for

struct InstructionSet {
  const char* name;
  TileKernel* kernel;
};

InstructionSet detect() {
#ifdef __x86_64__
  const char* setting = std::getenv("ATEN_CPU_CAPABILITY");
  const std::string_view limit = setting ? setting : "";
  if (limit != "default" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (limit != "avx2" && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512bw")) {
      return {"avx512", kAvx512Kernel};
    }
    return {"avx2", kAvx2Kernel};  // every processor with AVX2 has F16C
  }
#endif
  return {"portable", kPortableKernel};
}

const InstructionSet& chosen() {
  static const InstructionSet set = detect();
  return set;
}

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

Limits limits_of(const LinearParams& params) {
  if (params.transposed) {
    return {Method::kAcross, kAcrossRows, kRowMultiple, kAcrossColumns, kAcrossMultiple};
  }
  if (params.out.rows <= kMaxRowsForDot) return {Method::kDot, kDotRows, kDotRows, kDotColumns, 1};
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

}  // namespace

const char* instruction_set() { return chosen().name; }

void linear(const LinearParams& params, const Threads& threads) {
  const Matrix& out = params.out;
  const int64_t outputs = out.batches * out.rows * out.columns;
  if (outputs == 0) return;
  const double products = static_cast<double>(outputs) * static_cast<double>(params.x.columns + 1);
  const auto workers =
      static_cast<int>(std::clamp<double>(products / kProductsPerThread, 1, threads.count));
  const Tiling tiling(out, limits_of(params), workers);
  TileKernel* const kernel = chosen().kernel;

  // Threads take tiles as they become free, so a slow or busy core holds nobody up.
  std::atomic<int64_t> next{0};
  threads.run(std::min<int64_t>(workers, tiling.count()), 1, [&](int64_t, int64_t) {
    const std::unique_ptr<Workspace> workspace(new (std::nothrow) Workspace);
    if (!workspace) return;
    for (int64_t index = next++; index < tiling.count(); index = next++) {
      kernel(params, tiling[index], *workspace);
    }
  });
  if (next < tiling.count()) throw std::bad_alloc();  // no thread got a workspace
}

}  // namespace mxmm::cpu
