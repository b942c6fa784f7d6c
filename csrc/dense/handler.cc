// XLA's entry point for dense products: checks the buffers and walks their batch axes.
//
//   y (..., rows, columns) = left (..., rows, depth) @ right (..., depth, columns)
//
// An operand that is marked as transposed comes with its last two axes swapped.

#include <algorithm>

#include "dense/multiply.h"
#include "export.h"
#include "ffi/batch.h"
#include "ffi/errors.h"
#include "isa.h"
#include "pages.h"

namespace abele::dense {
namespace {

constexpr const char* kName = "dense_matmul";
// A multiplication here takes a fraction of the time of one in a one-row product with 4-bit weights.
constexpr double kMultiplicationCost = 0.25;
// Reading `right` takes as long as multiplying so many rows by it.
constexpr int64_t kReadingRows = 3;

bool is_float(const ffi::AnyBuffer& buffer) {
  return buffer.element_type() == ffi::F32 || buffer.element_type() == ffi::F16;
}

ffi::Error handle(ffi::ThreadPool pool, ffi::AnyBuffer left, ffi::AnyBuffer right,
                  ffi::Result<ffi::AnyBuffer> y, std::string_view kernel, bool left_transposed,
                  bool right_transposed) {
  const std::optional<Isa> isa = find_supported_isa(kernel);
  if (!isa) return refuse(kName, cannot_run(kernel));
  if (!is_float(left) || !is_float(right) || y->element_type() != ffi::F32) {
    return refuse(kName, "the operands must be float32 or float16, and the result float32");
  }
  const Batch batch(*y, std::max<size_t>(y->dimensions().size(), 2) - 2);
  if (!batch.fits(left, 2) || !batch.fits(right, 2) || !batch.fits(*y, 2) ||
      batch.size(left, left_transposed) != batch.size(*y, 0) ||
      batch.size(right, !right_transposed) != batch.size(*y, 1) ||
      batch.size(left, !left_transposed) != batch.size(right, right_transposed)) {
    return refuse(kName, misfit({{"left", left}, {"right", right}, {"y", *y}}));
  }
  const int64_t depth = batch.size(left, !left_transposed), columns = batch.size(*y, 1);
  if (y->element_count() == 0 || depth == 0) {
    std::fill_n(static_cast<float*>(y->untyped_data()), y->element_count(), 0.0f);
    return ffi::Error::Success();
  }

  prefer_huge_pages(y->untyped_data(), y->size_bytes());
  const auto compute = [&](int64_t index, int64_t rows, const Workers& workers) {
    const auto matrix = [&](const ffi::AnyBuffer& buffer, bool transposed) -> Matrix {
      return {batch.slice<char>(buffer, index), batch.size(buffer, 1),
              buffer.element_type() == ffi::F16 ? Element::kFloat16 : Element::kFloat32, transposed};
    };
    multiply({matrix(left, left_transposed), matrix(right, right_transposed), batch.slice<float>(*y, index),
              rows, depth, columns},
             float_routines_of<Routines>(*isa), workers);
  };
  // Members that share `right`, as replicas share a weight, are the rows of one product.
  const int64_t all_rows = y->element_count() / columns;
  const bool as_one = !left_transposed && int64_t(right.element_count()) == depth * columns &&
                      int64_t(left.element_count()) == all_rows * depth;
  const int64_t rows = as_one ? all_rows : batch.size(*y, 0);
  return (as_one ? Batch(*y, 0) : batch)
      .for_each(Workers(pool), kMultiplicationCost * (rows + kReadingRows) * depth * columns,
                [&](int64_t index, const Workers& workers) { compute(index, rows, workers); });
}

}  // namespace

ABELE_EXPORT XLA_FFI_Error* abele_dense_matmul(XLA_FFI_CallFrame* call_frame);

XLA_FFI_DEFINE_HANDLER_SYMBOL(abele_dense_matmul, handle,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<bool>("left_transposed")
                                  .Attr<bool>("right_transposed"));

}  // namespace abele::dense
