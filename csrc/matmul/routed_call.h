// The buffers of a product whose rows may choose among experts, and their batch axes.
//
//   x (M, depth), weights (any, any), and perhaps experts (M)  ->  y (M, width)
#pragma once

#include <optional>

#include "ffi/batch.h"
#include "matmul/routing.h"

namespace abele::matmul {

struct RoutedCall {
  ffi::AnyBuffer x, weights;
  std::optional<ffi::AnyBuffer> experts;
  ffi::AnyBuffer y;
  int64_t count;
  bool transposed;

  bool has_right_types() const {
    return x.element_type() == ffi::F32 && y.element_type() == ffi::F32 &&
           (!experts || experts->element_type() == ffi::S32);
  }

  // Whether the buffers suit a matrix of this shape.
  bool fits(int64_t rows, int64_t columns) const {
    if (y.dimensions().size() < 2 || count < 1 || rows % count != 0) return false;
    const Batch batch(y, y.dimensions().size() - 2);
    return batch.fits(x, 2) && batch.fits(weights, 2) && batch.size(x, 0) == batch.size(y, 0) &&
           batch.size(transposed ? x : y, 1) == columns &&
           batch.size(transposed ? y : x, 1) == rows / count &&
           (!experts || (batch.fits(*experts, 1) && batch.size(*experts, 0) == batch.size(y, 0)));
  }

  // Calls `compute(rows, address of the weights, workers)` for each member of the batch.
  template <class Compute>
  ffi::Error for_each(const Workers& workers, const Compute& compute) const {
    if (y.element_count() == 0) return ffi::Error::Success();
    size_t axes = y.dimensions().size() - 2;
    Rows sizes = {
        nullptr, nullptr, nullptr, y.dimensions()[axes], x.dimensions().back(), y.dimensions().back(), count};
    // Inner batch axes along which only the weights are shared become more rows of x.
    const auto varies = [&](const ffi::AnyBuffer& buffer) {
      return buffer.dimensions()[axes - 1] == y.dimensions()[axes - 1];
    };
    while (axes > 0 && weights.dimensions()[axes - 1] == 1 && varies(x) && (!experts || varies(*experts))) {
      sizes.rows *= y.dimensions()[--axes];
    }
    const Batch batch(y, axes);
    return batch.for_each(workers, double(sizes.rows) * sizes.depth * sizes.width,
                          [&](int64_t index, const Workers& own) {
                            Rows rows = sizes;
                            rows.x = batch.slice<float>(x, index);
                            rows.y = batch.slice<float>(y, index);
                            rows.experts = experts ? batch.slice<int32_t>(*experts, index) : nullptr;
                            compute(rows, batch.slice<char>(weights, index), own);
                          });
  }
};

}  // namespace abele::matmul
