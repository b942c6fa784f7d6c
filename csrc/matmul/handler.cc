// XLA's entry points for the quantised products: they check the buffers and walk their batch axes.
//
//   4 bits: x (M, K), codes (R, G, g/4), scale and bias (R, G)  ->  y (M, N)
//   8 bits: x (M, K), codes (N, K), scale (N, G)                ->  y (M, N)

#include <algorithm>

#include "export.h"
#include "ffi/batch.h"
#include "ffi/errors.h"
#include "matmul/multiply.h"

namespace abele::matmul {
namespace {

struct Call {
  const char* name;
  int bits;
  ffi::AnyBuffer x, codes, scale, bias, y;  // With 8 bits, the scale stands in for the bias.
  bool transposed;
};

bool types_agree(const Call& call) {
  const ffi::DataType parameters = call.scale.element_type();
  return call.x.element_type() == ffi::F32 && call.y.element_type() == ffi::F32 &&
         call.codes.element_type() == (call.bits == 4 ? ffi::U16 : ffi::S8) &&
         (parameters == ffi::F16 || parameters == ffi::F32) && call.bias.element_type() == parameters;
}

// The sizes of each product, without addresses, if the buffers agree on them.
std::optional<Product> measure(const Call& call) {
  if (call.y.dimensions().size() < 2) return std::nullopt;
  const Batch batch(call.y, call.y.dimensions().size() - 2);
  if (!batch.fits(call.x, 2) || !batch.fits(call.codes, call.bits == 4 ? 3 : 2) ||
      !batch.fits(call.scale, 2) || !batch.fits(call.bias, 2)) {
    return std::nullopt;
  }
  Weights weights = {};
  weights.bits = call.bits;
  weights.half_precision = call.scale.element_type() == ffi::F16;
  weights.rows = batch.size(call.codes, 0);
  if (call.bits == 4) {
    weights.groups = batch.size(call.codes, 1);
    weights.group_size = batch.size(call.codes, 2) * 4;
  } else {
    weights.groups = batch.size(call.scale, 1);
    weights.group_size = batch.size(call.codes, 1) / std::max<int64_t>(weights.groups, 1) / 4 * 4;
    if (weights.groups * weights.group_size != batch.size(call.codes, 1)) return std::nullopt;
  }
  weights.columns = weights.groups * weights.group_size;

  const int64_t rows = batch.size(call.x, 0);
  const int64_t depth = call.transposed ? weights.columns : weights.rows;
  const int64_t width = call.transposed ? weights.rows : weights.columns;
  const auto is_matrix = [&](const ffi::AnyBuffer& buffer, int64_t height, int64_t length) {
    return batch.size(buffer, 0) == height && batch.size(buffer, 1) == length;
  };
  if (!is_matrix(call.scale, weights.rows, weights.groups) ||
      !is_matrix(call.bias, weights.rows, weights.groups) || !is_matrix(call.x, rows, depth) ||
      !is_matrix(call.y, rows, width)) {
    return std::nullopt;
  }
  return Product{nullptr, weights, call.transposed, nullptr, rows, depth, width};
}

bool is_only_x_batched(const Call& call, size_t axis) {
  return call.x.dimensions()[axis] == call.y.dimensions()[axis] && call.codes.dimensions()[axis] == 1 &&
         call.scale.dimensions()[axis] == 1 && call.bias.dimensions()[axis] == 1;
}

ffi::Error multiply_batch(const Call& call, Product sizes, bool int8_activations, Isa isa,
                          const Workers& workers) {
  if (call.y.element_count() == 0 || sizes.depth == 0) {
    std::fill_n(call.y.typed_data<float>(), call.y.element_count(), 0.0f);
    return ffi::Error::Success();
  }
  // Inner batch axes along which the weights are shared become more rows of x.
  size_t axes = call.y.dimensions().size() - 2;
  while (axes > 0 && is_only_x_batched(call, axes - 1)) sizes.rows *= call.x.dimensions()[--axes];
  const Batch batch(call.y, axes);

  // Decompressing a weight costs about as much as multiplying by it.
  const double multiplications = (sizes.rows + 1) / 2.0 * sizes.depth * sizes.width;
  return batch.for_each(workers, multiplications, [&](int64_t index, const Workers& own_workers) {
    Product product = sizes;
    product.x = batch.slice<float>(call.x, index);
    product.weights.codes = batch.slice<char>(call.codes, index);
    product.weights.scale = batch.slice<void>(call.scale, index);
    product.weights.bias = call.bits == 4 ? batch.slice<void>(call.bias, index) : nullptr;
    product.y = batch.slice<float>(call.y, index);
    (int8_activations ? rounded::multiply : float32::multiply)(product, isa, own_workers);
  });
}

ffi::Error handle(const Call& call, bool int8_activations, std::string_view kernel, ffi::ThreadPool& pool) {
  const std::optional<Isa> isa = find_supported_isa(kernel);
  if (!isa) return refuse(call.name, cannot_run(kernel));
  if (!types_agree(call)) {
    return refuse(call.name,
                  std::string("x and the result must be float32, ") +
                      (call.bits == 4 ? "codes uint16, and scale and bias both float16 or both float32"
                                      : "codes int8, and scale float16 or float32"));
  }
  if (const std::optional<Product> sizes = measure(call)) {
    return multiply_batch(call, *sizes, int8_activations, *isa, Workers(pool));
  }
  if (call.bits == 8) {
    return refuse(call.name,
                  misfit({{"x", call.x}, {"codes", call.codes}, {"scale", call.scale}, {"result", call.y}}));
  }
  return refuse(call.name, misfit({{"x", call.x},
                                   {"codes", call.codes},
                                   {"scale", call.scale},
                                   {"bias", call.bias},
                                   {"result", call.y}}) +
                               (call.transposed ? ", transposed" : ", not transposed"));
}

ffi::Error handle_int4(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::AnyBuffer codes, ffi::AnyBuffer scale,
                       ffi::AnyBuffer bias, ffi::Result<ffi::AnyBuffer> y, bool transposed,
                       bool int8_activations, std::string_view kernel) {
  return handle({"int4_matmul", 4, x, codes, scale, bias, *y, transposed}, int8_activations, kernel, pool);
}

ffi::Error handle_int8(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::AnyBuffer codes, ffi::AnyBuffer scale,
                       ffi::Result<ffi::AnyBuffer> y, bool int8_activations, std::string_view kernel) {
  return handle({"int8_matmul", 8, x, codes, scale, scale, *y, true}, int8_activations, kernel, pool);
}

auto bind_x_codes_and_scale() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<ffi::AnyBuffer>()
      .Arg<ffi::AnyBuffer>()
      .Arg<ffi::AnyBuffer>();
}

}  // namespace

ABELE_EXPORT XLA_FFI_Error* abele_int4_matmul(XLA_FFI_CallFrame* call_frame);
ABELE_EXPORT XLA_FFI_Error* abele_int8_matmul(XLA_FFI_CallFrame* call_frame);

XLA_FFI_DEFINE_HANDLER_SYMBOL(abele_int4_matmul, handle_int4,
                              bind_x_codes_and_scale()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<bool>("transposed")
                                  .Attr<bool>("int8_activations")
                                  .Attr<std::string_view>("kernel"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(abele_int8_matmul, handle_int8,
                              bind_x_codes_and_scale()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<bool>("int8_activations")
                                  .Attr<std::string_view>("kernel"));

}  // namespace abele::matmul
