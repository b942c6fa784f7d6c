// XLA's entry point for the 4-bit product: checks the buffers and walks their batch axes.
//
//   x (..., M, K), codes (..., R, G, g/4), scale and bias (..., R, G)  ->  y (..., M, N)
//
// Every buffer has the same number of batch axes, and an operand's may have size 1 where it is shared.

#include <atomic>
#include <new>
#include <string>
#include <string_view>

#include "export.h"
#include "int4_matmul/multiply.h"
#include "xla/ffi/api/ffi.h"

namespace abele::int4 {
namespace {

namespace ffi = xla::ffi;
using Shape = ffi::AnyBuffer::Dimensions;

struct Buffers {
  ffi::AnyBuffer x, codes, scale, bias, y;
};

ffi::Error invalid(const std::string& message) {
  return ffi::Error::InvalidArgument("int4_matmul: " + message);
}

std::string describe(const ffi::AnyBuffer& buffer) {
  std::string sizes;
  for (const int64_t size : buffer.dimensions()) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  return "(" + sizes + ")";
}

bool types_agree(const Buffers& buffers) {
  const ffi::DataType parameters = buffers.scale.element_type();
  return buffers.x.element_type() == ffi::F32 && buffers.y.element_type() == ffi::F32 &&
         buffers.codes.element_type() == ffi::U16 && (parameters == ffi::F16 || parameters == ffi::F32) &&
         buffers.bias.element_type() == parameters;
}

bool shapes_agree(const Buffers& buffers, bool transposed) {
  const Shape x = buffers.x.dimensions(), codes = buffers.codes.dimensions(), y = buffers.y.dimensions();
  const Shape scale = buffers.scale.dimensions(), bias = buffers.bias.dimensions();
  const size_t rank = y.size();
  if (rank < 2 || x.size() != rank || codes.size() != rank + 1 || scale.size() != rank ||
      bias.size() != rank) {
    return false;
  }
  const size_t axes = rank - 2;
  for (const Shape& operand : {x, codes, scale, bias}) {
    for (size_t axis = 0; axis < axes; ++axis) {
      if (operand[axis] != 1 && operand[axis] != y[axis]) return false;
    }
  }
  const int64_t rows = codes[axes], groups = codes[axes + 1], columns = groups * codes[axes + 2] * 4;
  const auto is_matrix = [axes](Shape shape, int64_t height, int64_t width) {
    return shape[axes] == height && shape[axes + 1] == width;
  };
  return is_matrix(scale, rows, groups) && is_matrix(bias, rows, groups) &&
         x[axes + 1] == (transposed ? columns : rows) && is_matrix(y, x[axes], transposed ? rows : columns);
}

// The separate products in buffers that have been checked. Inner batch axes along which the weights
// are shared become more rows of x.
class Batch {
 public:
  Batch(const Buffers& buffers, bool transposed) : buffers_(buffers) {
    const Shape x = buffers.x.dimensions(), codes = buffers.codes.dimensions(), y = buffers.y.dimensions();
    axes_ = y.size() - 2;
    const int64_t rows = codes[axes_], groups = codes[axes_ + 1], group_size = codes[axes_ + 2] * 4;
    const bool half_precision = buffers.scale.element_type() == ffi::F16;
    const Weights weights = {nullptr, nullptr,   nullptr, half_precision, rows, groups * group_size,
                             groups,  group_size};
    shape_ = {nullptr, weights, transposed, nullptr, x[axes_], x[axes_ + 1], y[axes_ + 1]};

    while (axes_ > 0 && is_only_x_batched(axes_ - 1)) shape_.rows *= x[--axes_];
    for (size_t axis = 0; axis < axes_; ++axis) count_ *= y[axis];
  }

  int64_t count() const { return count_; }

  Product operator[](int64_t index) const {
    Product product = shape_;
    product.x = static_cast<const float*>(slice(buffers_.x, index));
    product.weights.codes = static_cast<const uint16_t*>(slice(buffers_.codes, index));
    product.weights.scale = slice(buffers_.scale, index);
    product.weights.bias = slice(buffers_.bias, index);
    product.y = static_cast<float*>(slice(buffers_.y, index));
    return product;
  }

 private:
  bool is_only_x_batched(size_t axis) const {
    return buffers_.x.dimensions()[axis] == buffers_.y.dimensions()[axis] &&
           buffers_.codes.dimensions()[axis] == 1 && buffers_.scale.dimensions()[axis] == 1 &&
           buffers_.bias.dimensions()[axis] == 1;
  }

  void* slice(const ffi::AnyBuffer& buffer, int64_t index) const {
    const Shape shape = buffer.dimensions(), whole = buffers_.y.dimensions();
    int64_t stride = ffi::ByteWidth(buffer.element_type()), offset = 0;
    for (size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
      if (axis >= axes_) continue;
      if (shape[axis] != 1) offset += index % whole[axis] * stride;
      index /= whole[axis];
    }
    return static_cast<char*>(buffer.untyped_data()) + offset;
  }

  const Buffers& buffers_;
  Product shape_;
  size_t axes_;
  int64_t count_ = 1;
};

ffi::Error multiply_batch(const Batch& batch, Isa isa, const Workers& workers) {
  // With a product for every thread, it is cheaper to hand out whole products than to split each.
  const bool whole_products = batch.count() >= workers.count();
  const Workers outer = whole_products ? workers.at_most(useful_workers(batch[0], batch.count())) : Workers();
  const Workers inner = whole_products ? Workers() : workers;
  std::atomic<bool> out_of_memory = false;
  outer.for_each(batch.count(), [&](int64_t index) {
    try {
      multiply(batch[index], isa, inner);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  });
  if (out_of_memory) return {ffi::ErrorCode::kResourceExhausted, "int4_matmul: no memory for a copy of x"};
  return ffi::Error::Success();
}

ffi::Error handle(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::AnyBuffer codes, ffi::AnyBuffer scale,
                  ffi::AnyBuffer bias, ffi::Result<ffi::AnyBuffer> y, bool transposed,
                  std::string_view kernel) {
  const Buffers buffers = {x, codes, scale, bias, *y};
  const std::optional<Isa> isa = find_supported_isa(kernel);
  if (!isa) {
    return invalid("the program was compiled for the '" + std::string(kernel) +
                   "' kernel, which cannot run here");
  }
  if (!types_agree(buffers)) {
    return invalid(
        "x and the result must be float32, codes uint16, and scale and bias both float16 or both float32");
  }
  if (!shapes_agree(buffers, transposed)) {
    return invalid("the shapes do not fit together: x " + describe(x) + ", codes " + describe(codes) +
                   ", scale " + describe(scale) + ", bias " + describe(bias) + ", result " + describe(*y) +
                   (transposed ? ", transposed" : ", not transposed"));
  }
  return multiply_batch(Batch(buffers, transposed), *isa, Workers(pool));
}

}  // namespace

ABELE_EXPORT XLA_FFI_Error* abele_int4_matmul(XLA_FFI_CallFrame* call_frame);

XLA_FFI_DEFINE_HANDLER_SYMBOL(abele_int4_matmul, handle,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<bool>("transposed")
                                  .Attr<std::string_view>("kernel"));

}  // namespace abele::int4
