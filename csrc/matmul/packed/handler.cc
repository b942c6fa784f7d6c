// XLA's entry points for packed matrices: they check the buffers and walk their batch axes.

#include "export.h"
#include "ffi/errors.h"
#include "matmul/packed/format.h"
#include "matmul/packed/multiply.h"
#include "matmul/routed_call.h"
#include "pages.h"

namespace abele::matmul::packed {
namespace {

using Numbers = ffi::Span<const int64_t>;

// The matrix that `format` describes, if the last two axes of `data` hold it.
std::optional<Matrix> matrix_in(const ffi::AnyBuffer& data, Numbers format) {
  const std::optional<Matrix> matrix = describe(format.begin(), format.size());
  const Shape shape = data.dimensions();
  const bool fits = matrix && shape.size() >= 2 && shape[shape.size() - 2] == matrix->tiles &&
                    shape.back() == matrix->tile_bytes;
  return fits ? matrix : std::nullopt;
}

ffi::Error handle_product(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::AnyBuffer data,
                          ffi::RemainingArgs rest, ffi::Result<ffi::AnyBuffer> y, Numbers format,
                          int64_t count, bool transposed, bool int8_activations, std::string_view kernel) {
  constexpr const char* kName = "packed_matmul";
  const std::optional<Isa> isa = find_supported_isa(kernel);
  if (!isa) return refuse(kName, cannot_run(kernel));
  RoutedCall call = {x, data, std::nullopt, *y, count, transposed};
  if (!rest.empty()) call.experts = rest.get<ffi::AnyBuffer>(0).value();
  if (!call.has_right_types() || data.element_type() != ffi::U8) {
    return refuse(kName, "x and the result must be float32, the matrix uint8, and experts int32");
  }
  const std::optional<Matrix> matrix = matrix_in(data, format);
  if (!matrix || !call.fits(matrix->rows, matrix->columns)) {
    return refuse(kName, misfit({{"x", x}, {"data", data}, {"result", *y}}));
  }
  prefer_huge_pages(y->untyped_data(), y->size_bytes());
  return call.for_each(Workers(pool), [&](const Rows& rows, const char* weights, const Workers& workers) {
    Product product = {rows, *matrix, transposed, int8_activations};
    product.matrix.data = weights;
    multiply(product, *isa, workers);
  });
}

ffi::Error handle_rows(ffi::ThreadPool pool, ffi::AnyBuffer indices, ffi::AnyBuffer data,
                       ffi::Result<ffi::AnyBuffer> y, Numbers format, std::string_view kernel) {
  constexpr const char* kName = "packed_rows";
  const std::optional<Isa> isa = find_supported_isa(kernel);
  if (!isa) return refuse(kName, cannot_run(kernel));
  if (indices.element_type() != ffi::S32 || data.element_type() != ffi::U8 || y->element_type() != ffi::F32) {
    return refuse(kName, "the result must be float32, the matrix uint8, and indices int32");
  }
  const std::optional<Matrix> matrix = matrix_in(data, format);
  const Batch batch(*y, std::max<size_t>(y->dimensions().size(), 2) - 2);
  if (!matrix || !batch.fits(*y, 2) || !batch.fits(data, 2) || !batch.fits(indices, 1) ||
      batch.size(indices, 0) != batch.size(*y, 0) || batch.size(*y, 1) != matrix->columns) {
    return refuse(kName, misfit({{"indices", indices}, {"data", data}, {"result", *y}}));
  }
  const int64_t count = batch.size(*y, 0);
  return batch.for_each(Workers(pool), 4.0 * kTileRows * count * matrix->columns,
                        [&](int64_t index, const Workers& workers) {
                          Matrix member = *matrix;
                          member.data = batch.slice<char>(data, index);
                          gather(member, batch.slice<int32_t>(indices, index), count,
                                 batch.slice<float>(*y, index), *isa, workers);
                        });
}

auto bind_two_operands() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>();
}

}  // namespace

ABELE_EXPORT XLA_FFI_Error* abele_packed_matmul(XLA_FFI_CallFrame* call_frame);
ABELE_EXPORT XLA_FFI_Error* abele_packed_rows(XLA_FFI_CallFrame* call_frame);

XLA_FFI_DEFINE_HANDLER_SYMBOL(abele_packed_matmul, handle_product,
                              bind_two_operands()
                                  .RemainingArgs()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<Numbers>("format")
                                  .Attr<int64_t>("count")
                                  .Attr<bool>("transposed")
                                  .Attr<bool>("int8_activations")
                                  .Attr<std::string_view>("kernel"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    abele_packed_rows, handle_rows,
    bind_two_operands().Ret<ffi::AnyBuffer>().Attr<Numbers>("format").Attr<std::string_view>("kernel"));

}  // namespace abele::matmul::packed
