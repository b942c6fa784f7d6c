// XLA's entry point for products with float experts. Each expert's rows are one dense product.

#include <algorithm>

#include "dense/multiply.h"
#include "export.h"
#include "ffi/errors.h"
#include "isa.h"
#include "matmul/routed_call.h"
#include "scratch.h"

namespace abele::dense {
namespace {

constexpr const char* kName = "routed_matmul";

void multiply_experts(const matmul::Rows& rows, Matrix weights, const Routines& routines,
                      const Workers& workers) {
  const matmul::Routing routing(rows);
  const int64_t depth = rows.depth, width = rows.width;
  const auto multiply_rows = [&](const float* x, float* y, int64_t count) {
    const Matrix left = {reinterpret_cast<const char*>(x), depth, Element::kFloat32, false};
    multiply({left, weights, y, count, depth, width}, routines,
             workers.enough_for(double(count) * depth * width));
  };
  for (int64_t expert = 0; expert < rows.count;
       ++expert, weights.data += depth * width * element_bytes(weights)) {
    const int64_t count = routing.count(expert), *own = routing.rows(expert);
    if (count == 0) continue;
    if (own[count - 1] - own[0] < count) {
      multiply_rows(rows.x + own[0] * depth, rows.y + own[0] * width, count);
      continue;
    }
    const Scratch scratch(count * (depth + width) * sizeof(float));
    float *x = scratch.as<float>(), *y = x + count * depth;
    for (int64_t i = 0; i < count; ++i) std::copy_n(rows.x + own[i] * depth, depth, x + i * depth);
    multiply_rows(x, y, count);
    for (int64_t i = 0; i < count; ++i) std::copy_n(y + i * width, width, rows.y + own[i] * width);
  }
}

ffi::Error handle(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::AnyBuffer matrix, ffi::RemainingArgs rest,
                  ffi::Result<ffi::AnyBuffer> y, int64_t count, bool transposed, std::string_view kernel) {
  const std::optional<Isa> isa = find_supported_isa(kernel);
  if (!isa) return refuse(kName, cannot_run(kernel));
  matmul::RoutedCall call = {x, matrix, std::nullopt, *y, count, transposed};
  if (!rest.empty()) call.experts = rest.get<ffi::AnyBuffer>(0).value();
  const ffi::DataType type = matrix.element_type();
  if (!call.has_right_types() || (type != ffi::F32 && type != ffi::F16 && type != ffi::U16)) {
    return refuse(
        kName, "x and the result must be float32, the matrix float32, float16 or uint16, and experts int32");
  }
  const Shape shape = matrix.dimensions();
  if (shape.size() < 2 || !call.fits(shape[shape.size() - 2], shape.back())) {
    return refuse(kName, misfit({{"x", x}, {"matrix", matrix}, {"result", *y}}));
  }
  const Element element = type == ffi::F32   ? Element::kFloat32
                          : type == ffi::F16 ? Element::kFloat16
                                             : Element::kBfloat16;
  return call.for_each(Workers(pool),
                       [&](const matmul::Rows& rows, const char* data, const Workers& workers) {
                         multiply_experts(rows, {data, shape.back(), element, transposed},
                                          float_routines_of<Routines>(*isa), workers);
                       });
}

}  // namespace

ABELE_EXPORT XLA_FFI_Error* abele_routed_matmul(XLA_FFI_CallFrame* call_frame);

XLA_FFI_DEFINE_HANDLER_SYMBOL(abele_routed_matmul, handle,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<int64_t>("count")
                                  .Attr<bool>("transposed")
                                  .Attr<std::string_view>("kernel"));

}  // namespace abele::dense
