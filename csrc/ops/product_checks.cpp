// What the product op checks before it launches anything.
#include <cmath>
#include <limits>
#include <utility>

#include "ops/product.h"

namespace mxmm::ops {
namespace {

void check_batches(const Tensor& x, const Tensor& w) {
  STD_TORCH_CHECK(w.dim() == 2 || (w.dim() == 3 && x.dim() == 3 && x.size(0) == w.size(0)),
                  "w has shape ", to_text(w.sizes()), " and x has shape ", to_text(x.sizes()),
                  "; w must be [N, K], or [B, N, K] with x [B, M, K]");
}

void check_groups(const Product& p) {
  STD_TORCH_CHECK(p.x.codes.dim() == 2, "x has shape ", to_text(p.x.codes.sizes()),
                  "; it must be [T, K], with its rows sorted by expert");
  STD_TORCH_CHECK(p.w.codes.dim() == 3, "w has shape ", to_text(p.w.codes.sizes()),
                  "; it must be [E, N, K], a matrix for each expert");
  const auto refuse = [](bool given, const char* what, const char* format = "") {
    STD_TORCH_CHECK(!given, "offsets are given and ", what, format,
                    "; no kernel takes both, so call the op for each group");
  };
  refuse(!info(p.x.format).dense(), "x is ", info(p.x.format).name);
  refuse(p.x.global_scale.has_value(), "x has a global scale");
  refuse(p.c.has_value(), "so is c");
  refuse(p.alpha != 1, "alpha is not 1");
  refuse(!info(p.out_format).dense(), "the output format is ", info(p.out_format).name);
}

View checked_offsets(const Tensor& offsets, const Tensor& w) {
  STD_TORCH_CHECK(offsets.scalar_type() == ScalarType::Int, "offsets is ", offsets.scalar_type(),
                  "; it must be int32, as from counts.cumsum(0, dtype=torch.int32)");
  STD_TORCH_CHECK(offsets.dim() == 1 && offsets.size(0) == w.size(0), "offsets has shape ",
                  to_text(offsets.sizes()), "; it must be [", w.size(0),
                  "], the end of each expert's rows, with no leading zero");
  check_same_device(offsets, "offsets", w, "w");
  return checked_view(offsets, "offsets");
}

void check_activations(const Operand& x, const FormatInfo& format, int64_t k) {
  STD_TORCH_CHECK(!format.dense(), "activations is ", format.name, "; it must be a packed format");
  STD_TORCH_CHECK(info(x.format).dense(), "x is ", info(x.format).name,
                  "; activations quantises a dense x");
  STD_TORCH_CHECK(!x.global_scale,
                  "x has a global scale, which activations would replace; quantise x first");
  STD_TORCH_CHECK(k % format.k_multiple() == 0, "x has K = ", k, "; ", format.name,
                  " needs a multiple of ", format.k_multiple());
}

float checked_factor(double value, const char* name) {
  STD_TORCH_CHECK(!std::isfinite(value) || std::abs(value) <= std::numeric_limits<float>::max(),
                  name, " is ", value, "; it must fit float32");
  return static_cast<float>(value);
}

void check_output(const Product& p, const LinearParams& params) {
  const int64_t n = params.n();
  const FormatInfo& format = info(p.out_format);
  if (format.dense()) {
    STD_TORCH_CHECK(!p.out_global_scale, "out_global_scale is given, but out_format is ",
                    format.name, "; only a packed output has a global scale");
    return;
  }
  STD_TORCH_CHECK(is_packed_output(p.out_format), "out_format is ", format.name,
                  "; it must be nvfp4, mxfp4, mxfp8 or a dense format");
  STD_TORCH_CHECK(n % format.block == 0, "the output has N = ", n, "; ", format.name,
                  " needs a multiple of ", format.block);
  if (p.out_global_scale) {
    check_same_device(*p.out_global_scale, "out_global_scale", p.w.codes, "w");
    checked_global_scale({"out", p.out_format, p.w.codes, {}, p.out_global_scale, "_global_scale"},
                         params.x);
  }
}

}  // namespace

Matrix checked_bias(const Tensor& bias, const char* name, const Tensor& w, int64_t n) {
  STD_TORCH_CHECK(bias.dim() == 1 && bias.size(0) == n, name, " has shape ", to_text(bias.sizes()),
                  "; it must be [", n, "], one value for each column of the output");
  check_same_device(bias, name, w, "w");
  return dense_matrix(bias, name);
}

// As a batch of single rows.
Matrix checked_biases(const Tensor& bias, const char* name, const Tensor& w, int64_t n) {
  STD_TORCH_CHECK(bias.dim() == 2 && bias.size(0) == w.size(0) && bias.size(1) == n, name,
                  " has shape ", to_text(bias.sizes()), "; it must be [", w.size(0), ", ", n,
                  "], a row for each expert");
  check_same_device(bias, name, w, "w");
  Matrix matrix = dense_matrix(bias, name);
  std::swap(matrix.batches, matrix.rows);
  std::swap(matrix.codes.batch_stride, matrix.codes.row_stride);
  return matrix;
}

Matrix checked_c(Tensor& c, const char* name, const Tensor& w, const Integers& shape) {
  STD_TORCH_CHECK(c.sizes().equals(shape), name, " has shape ", to_text(c.sizes()),
                  "; it must have the output's, ", to_text(shape));
  check_same_device(c, name, w, "w");
  dense_format(c.scalar_type(), name);
  if (c.dim() > w.dim()) c = as_rows(c, name);
  return dense_matrix(c, name);
}

Invariance checked_invariance(int64_t id) {
  STD_TORCH_CHECK(id >= 0 && id <= static_cast<int64_t>(Invariance::kRowsAndColumns),
                  "invariance is ", id, "; it must be 0, 1 or 2");
  return static_cast<Invariance>(id);
}

LinearParams checked(Product& p, Integers& shape) {
  Tensor& x = p.x.codes;
  const Tensor& w = p.w.codes;
  if (p.offsets) {
    check_groups(p);
  } else {
    check_batches(x, w);
  }
  check_same_device(x, "x", w, "w");
  STD_TORCH_CHECK(!p.plan || x.is_cuda(),
                  "plan names a GPU kernel, but the operands are on the CPU");
  shape = x.sizes().vec();
  if (shape.size() > 2 && w.dim() == 2) {
    STD_TORCH_CHECK(info(p.x.format).dense(), "x.codes has shape ", to_text(shape),
                    "; a packed x must be a matrix or a row");
    check_dtype(p.x);
    x = as_rows(x, "x");
  }

  LinearParams params;
  params.x = checked_matrix(p.x);
  params.w = checked_matrix(p.w);
  params.transposed = p.transposed;
  const int64_t w_k = p.transposed ? params.w.rows : params.w.columns;
  STD_TORCH_CHECK(params.k() == w_k, "x has K = ", params.k(), " but w has K = ", w_k,
                  "; the dimensions that are summed over must match");
  if (p.activations) check_activations(p.x, info(*p.activations), params.k());
  STD_TORCH_CHECK(!p.only_if_faster || p.activations == Format::kFp8,
                  "only_if_faster is set; it needs fp8 activations");
  if (p.offsets) {
    STD_TORCH_CHECK(!p.transposed || !params.w.has_row_scales(),
                    "w has a global scale for each row, which lies along the transposed sum; "
                    "multiply x by it first");
    params.offsets = checked_offsets(*p.offsets, w);
  }

  shape.back() = params.n();
  if (p.bias)
    params.bias = (p.offsets ? checked_biases : checked_bias)(*p.bias, "bias", w, params.n());
  if (p.c) params.c = checked_c(*p.c, "c", w, shape);
  params.alpha = checked_factor(p.alpha, "alpha");
  const float beta = checked_factor(p.beta, "beta");
  params.beta = p.c ? beta : 0;
  if (p.beta == 0) params.c = {};  // as in torch.addmm, NaN and Inf in c then have no effect
  check_output(p, params);
  return params;
}

}  // namespace mxmm::ops
