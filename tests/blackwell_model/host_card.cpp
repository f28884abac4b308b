// Runs the check of the native kernels without a GPU, and prints what it finds. The general kernel
// is a loop that sums backwards, and a native one feeds the model. Usage: host_card FAULT KIND
#include <algorithm>
#include <iostream>
#include <string>

#include "blackwell_model/execute.h"
#include "kernels/blackwell/trial.h"
#include "kernels/linear.h"
#include "ops/native_check.h"

namespace mxmm {
namespace {

namespace model = ptx::model;

model::Fault fault;
model::Kind faulty_kind;

float& output(const LinearParams& params, int64_t row, int64_t column) {
  return reinterpret_cast<float*>(params.out.codes.row(0, row))[column];
}

std::vector<float> decoded(const Matrix& matrix) {
  std::vector<float> values(matrix.rows * matrix.columns);
  visit(matrix.format, [&](auto format) {
    for (int64_t i = 0; i < matrix.rows * matrix.columns; ++i) {
      values[i] = scaled_code<decltype(format)>(matrix, 0, i / matrix.columns, i % matrix.columns);
    }
  });
  return values;
}

void multiply_in_fp32(const LinearParams& params, int64_t m, int64_t n) {
  const std::vector<float> x = decoded(params.x);
  const std::vector<float> w = decoded(params.w);
  const int64_t depth = params.k();
  for (int64_t i = 0; i < m * n; ++i) {
    float sum = 0;
    for (int64_t k = depth - 1; k >= 0; --k) sum += x[i / n * depth + k] * w[i % n * depth + k];
    output(params, i / n, i % n) = sum;
  }
}

model::Type type_of(Format format) {
  if (format == Format::kMxfp8) return model::Type::kE4m3;
  if (format == Format::kMxfp8E5m2) return model::Type::kE5m2;
  if (format == Format::kMxfp6E3m2) return model::Type::kE3m2;
  return format == Format::kMxfp6E2m3 ? model::Type::kE2m3 : model::Type::kE2m1;
}

// Puts a code where element `i` of a fragment goes.
template <int K>
void place(uint32_t* fragment, int i, const Matrix& matrix, int64_t row, int64_t k) {
  const int bits = info(matrix.format).code_bits;
  const uint8_t* bytes = matrix.codes.row(0, row);
  const uint32_t pair = bytes[k * bits / 8] | bytes[(k * bits + bits - 1) / 8] << 8;
  const uint32_t code = (pair >> k * bits % 8 & ((1 << bits) - 1))
                        << (K == 32 && bits == 4 ? 2 : 0);
  fragment[i / model::kPerRegister<K>] |= code << i % model::kPerRegister<K> * (256 / K);
}

// Bytes that the instruction shouldn't read hold the scales that follow, as in a real kernel.
uint32_t scale_word(const Matrix& matrix, int64_t row, int64_t k) {
  const int block = info(matrix.format).block;
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) {
    word |= uint32_t{matrix.scales.row(0, row)[(k + int64_t{i} * block) % matrix.columns / block]}
            << 8 * i;
  }
  return word;
}

// The first 16 x 8 outputs. The instruction takes no negative scales, so their rows are left out.
template <int Scales>
void multiply_on_model(const LinearParams& params, model::Kind kind) {
  constexpr int kK = Scales == 1 ? 32 : 64;
  static constexpr model::Values kValues = model::all_values();
  const Matrix& x = params.x;
  const Matrix& w = params.w;
  const model::Fault own = kind == faulty_kind ? fault : model::Fault::kNone;
  const model::Instruction op{kind, type_of(x.format), type_of(w.format), {}, {}, own};
  model::Sums sums[model::kLanes] = {};
  bool is_negative[16] = {};
  for (int64_t k = 0; k < params.k(); k += kK) {
    model::Registers warp[model::kLanes] = {};
    for (int lane = 0; lane < model::kLanes; ++lane) {
      uint32_t* mine = warp[lane].at;
      for (int i = 0; i < kK / 2; ++i) {
        const model::Cell a = model::cell_of_a<kK>({lane, i});
        place<kK>(mine + model::kFirstA, i, x, a.row, k + a.column);
        const model::Cell b = model::cell_of_b<kK>({lane, i / 2});
        place<kK>(mine + model::kFirstB, i / 2, w, b.column, k + b.row);
      }
      const int row = lane / 4 + lane % 2 * 8;
      mine[model::kScaleA] = scale_word(x, row, k);
      mine[model::kScaleB] = scale_word(w, lane / 4, k);
      is_negative[row] |= Scales == 4 && (mine[model::kScaleA] & 0x80808080) != 0;
    }
    const auto read = [&](int lane, int index) { return warp[lane].at[index]; };
    for (int lane = 0; lane < model::kLanes; ++lane) {
      sums[lane] = model::execute<Scales>(op, kValues, lane, sums[lane], read);
    }
  }
  for (int i = 0; i < 4 * model::kLanes; ++i) {
    const model::Cell c = model::cell_of_c({i / 4, i % 4});
    if (!is_negative[c.row]) output(params, c.row, c.column) = sums[i / 4].at[i % 4];
  }
}

}  // namespace

// A native plan follows the general one of its problem, so its other outputs are that one's.
void cuda::linear(const Queue& /*queue*/, const LinearParams& params, const Problem& problem,
                  const Plan& plan, void* /*partial_sums*/, const Fusion& /*fusion*/) {
  static std::vector<float> latest;
  float* out = &output(params, 0, 0);
  if (!is_blackwell(plan.kernel)) {
    multiply_in_fp32(params, problem.m, problem.n);
    latest.assign(out, out + problem.m * problem.n);
    return;
  }
  std::copy(latest.begin(), latest.end(), out);
  if (problem.x_format == Format::kNvfp4) {
    multiply_on_model<4>(params, model::Kind::kNvf4);
  } else if (problem.x_format == Format::kMxfp4) {
    multiply_on_model<2>(params, model::Kind::kMxf4);
  } else {
    multiply_on_model<1>(params, model::Kind::kMxf8f6f4);
  }
}

namespace blackwell {

Trial::Trial(const Device& device, int device_index) : queue_{&device, device_index, nullptr} {
  static_cast<void>(capture_mode_);  // the host has no captures
}

Trial::~Trial() {
  for (void* allocation : allocations_) delete[] static_cast<uint8_t*>(allocation);
}

uint8_t* Trial::upload(const std::vector<uint8_t>& bytes) {
  auto* copy = static_cast<uint8_t*>(allocations_.emplace_back(new uint8_t[bytes.size()]));
  std::copy(bytes.begin(), bytes.end(), copy);
  return copy;
}

// NOLINTBEGIN(readability-convert-member-functions-to-static): on a GPU they use the stream
std::vector<float> Trial::download(const uint8_t* values, int64_t count) const {
  const auto* first = reinterpret_cast<const float*>(values);
  return {first, first + count};
}

void Trial::fill(uint8_t* bytes, uint8_t value, int64_t count) const {
  std::fill_n(bytes, count, value);
}
// NOLINTEND(readability-convert-member-functions-to-static)

}  // namespace blackwell
}  // namespace mxmm

int main(int count, char** arguments) {
  if (count != 3) return 2;
  mxmm::fault = static_cast<mxmm::model::Fault>(std::stoi(arguments[1]));
  mxmm::faulty_kind = static_cast<mxmm::model::Kind>(std::stoi(arguments[2]));
  const mxmm::Device card{120, 170, 99 << 10, 100 << 10};
  const mxmm::ops::Comparison comparison = mxmm::ops::compare_native_with_portable(card, 0);
  std::cout << (comparison.agreed ? "agreed: " : "disagreed: ") << comparison.finding << '\n';
}
