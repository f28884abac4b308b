// A compiler may get one instance of a template wrong and the others right, so every instance runs:
// for each format, the dot method with each number of rows, and the other methods on both sides.
#include "cpu/check.h"

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <memory>
#include <sstream>
#include <vector>

#include "cpu/samples.h"

namespace mxmm::cpu {
namespace {

// Both end within a vector of codes. The first takes the dot method through two chunks, and the
// second is more than a panel's depth and a vector of MX scales.
constexpr int kLongK = 4096 + 160;
constexpr int kMiddleK = 512 + 32;
constexpr int kShortK = 160;
// More than a register tile, so that the last one is ragged.
constexpr int kTokens = 17;
constexpr int kWeightRows = kColumnMultiple + 1;
constexpr Format kDenseFormats[] = {Format::kBf16, Format::kFp16, Format::kFp32};

// The caller may flush subnormals, round otherwise or trap.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  DefaultArithmetic& operator=(const DefaultArithmetic&) = delete;
  ~DefaultArithmetic() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_{};
};

Matrix corner(const Sample& sample, int64_t rows, int64_t columns) {
  Matrix matrix = sample.matrix();
  matrix.rows = rows;
  matrix.columns = columns;
  return matrix;
}

class Checker {
 public:
  Checker(TileKernel* kernel, TileKernel* portable) : kernel_(kernel), portable_(portable) {
    for (int id = 0; id < kFormatCount; ++id) {
      ordinary_.push_back(Sample::ordinary(static_cast<Format>(id), kWeightRows, kLongK));
    }
  }

  std::optional<std::string> run() {
    for (const Sample& sample : ordinary_) {
      check_sums(sample);
      check_codes(sample.matrix().format);
      check_pairs(sample);
    }
    check_outputs();
    return difference_;
  }

 private:
  const Sample& ordinary(Format format) const { return ordinary_[static_cast<int>(format)]; }

  // Of the left operand. Its rows are not the right one's, whose product would hide a
  // transposition.
  Matrix left(Format format, int64_t rows, int64_t columns) const {
    Matrix x = corner(ordinary(format), rows, columns);
    x.codes.data = x.codes.row(0, kWeightRows - rows);
    return x;
  }

  void check_sums(const Sample& sample) {
    const Format format = sample.matrix().format;
    for (int rows = 1; rows <= kDotRows; ++rows) {
      const int k = kLongK / rows / 32 * 32;
      compare(Method::kDot, left(Format::kBf16, rows, k), corner(sample, 3, k));
    }
    compare(Method::kPanel, left(format, kTokens, kPanelDepth + 32),
            corner(sample, kWeightRows, kPanelDepth + 32));
    compare(Method::kAcross, left(format, 2, 32), corner(sample, 32, kMiddleK));
    // Columns that lie apart are first gathered.
    const Sample apart = Sample::ordinary(format, 32, kShortK, 2);
    compare(Method::kDot, corner(apart, 1, kShortK), corner(apart, 3, kShortK));
    compare(Method::kPanel, corner(apart, 2, 32), corner(apart, 3, 32));
    compare(Method::kAcross, corner(apart, 2, 32), apart.matrix());
  }

  void check_codes(Format format) {
    const Sample rows = Sample::every_code_in_rows(format);
    const int64_t k = rows.matrix().columns;
    for (int m = 1; m <= kDotRows; ++m) {
      compare(Method::kDot, left(Format::kBf16, m, k), rows.matrix());
    }
    compare(Method::kPanel, left(Format::kBf16, 1, k), rows.matrix());
    compare(Method::kAcross, left(Format::kBf16, 1, 1),
            Sample::every_code_in_a_row(format).matrix());
  }

  // The dot method arranges x to suit the weight.
  void check_pairs(const Sample& w) {
    for (const Sample& x : ordinary_) {
      compare(Method::kDot, left(x.matrix().format, 1, kShortK), corner(w, 2, kShortK));
    }
  }

  void check_outputs() {
    LinearParams params;
    params.x = left(Format::kNvfp4, 2, 32);
    params.w = corner(ordinary(Format::kMxfp8), kWeightRows, 32);
    params.alpha = 0.3F;
    params.beta = -1.7F;
    for (const Format out : kDenseFormats) {
      params.c = {};
      compare(Method::kDot, params, out);
      for (const Format addend : kDenseFormats) {
        params.bias = corner(ordinary(addend), 1, kWeightRows);
        params.c = left(addend, 2, kWeightRows);
        compare(Method::kDot, params, out);
      }
    }
  }

  void compare(Method method, const Matrix& x, const Matrix& w) {
    LinearParams params;
    params.x = x;
    params.w = w;
    params.transposed = method == Method::kAcross;
    compare(method, params, Format::kFp32);
  }

  void compare(Method method, const LinearParams& params, Format out) {
    if (difference_) return;
    // Two different huge numbers, so that an element that isn't written cannot agree.
    const std::vector<float> found = product(kernel_, method, params, out, 0x7a);
    const std::vector<float> expected = product(portable_, method, params, out, 0x7b);
    const auto same = [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); };
    const auto [ours, theirs] = std::mismatch(found.begin(), found.end(), expected.begin(), same);
    if (ours == found.end()) return;
    const int64_t at = ours - found.begin();
    const char* name = method == Method::kDot     ? "dot"
                       : method == Method::kPanel ? "panel"
                                                  : "across";
    std::ostringstream text;
    text.precision(9);
    text << info(params.x.format).name << " x " << info(params.w.format).name << " -> "
         << info(out).name << " by the " << name << " method with M = " << params.x.rows
         << ": element [" << at / params.n() << ", " << at % params.n() << "] is " << *ours
         << ", where the portable code gives " << *theirs;
    difference_ = text.str();
  }

  std::vector<float> product(TileKernel* kernel, Method method, LinearParams params, Format out,
                             uint8_t filler) {
    const int64_t m = params.x.rows;
    const int64_t n = params.n();
    const int64_t item_bytes = info(out).code_bits / 8;
    std::vector<uint8_t> bytes(m * n * item_bytes, filler);
    params.out = {out, 1, m, n, {bytes.data(), 0, n * item_bytes, item_bytes}, {}, {}};
    const int64_t most = method == Method::kAcross ? kAcrossColumns : kPanelColumns;
    for (int64_t column = 0; column < n; column += most) {
      const auto columns = static_cast<int>(std::min(most, n - column));
      kernel(params, {method, 0, 0, column, static_cast<int>(m), columns}, *workspace_);
    }
    std::vector<float> values(m * n);
    visit(out, [&](auto format) {
      for (int64_t i = 0; i < m * n; ++i) {
        values[i] = load<typename decltype(format)::Element>(bytes.data(), item_bytes, i);
      }
    });
    return values;
  }

  TileKernel* kernel_;
  TileKernel* portable_;
  std::unique_ptr<Workspace> workspace_ = std::make_unique<Workspace>();
  std::vector<Sample> ordinary_;
  std::optional<std::string> difference_;
};

}  // namespace

std::optional<std::string> first_difference(TileKernel* kernel, TileKernel* portable) {
  const DefaultArithmetic arithmetic;
  return Checker(kernel, portable).run();
}

}  // namespace mxmm::cpu
