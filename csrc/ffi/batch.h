// The batch axes that `vmap` puts before the axes of every buffer. An operand's may have size 1, where it
// is shared.
#pragma once

#include <functional>

#include "parallel.h"
#include "xla/ffi/api/ffi.h"

namespace abele {

namespace ffi = xla::ffi;
using Shape = ffi::AnyBuffer::Dimensions;

class Batch {
 public:
  // The first `axes` axes of the result.
  Batch(const ffi::AnyBuffer& result, size_t axes) : shape_(result.dimensions()), axes_(axes) {}

  // Whether the operand has these batch axes and then `rank` more.
  bool fits(const ffi::AnyBuffer& operand, size_t rank) const;

  // The size of one of the axes that follow the batch axes.
  int64_t size(const ffi::AnyBuffer& buffer, size_t axis) const { return buffer.dimensions()[axes_ + axis]; }

  int64_t count() const;

  // The part of a buffer that belongs to one member of the batch.
  template <class T>
  T* slice(const ffi::AnyBuffer& buffer, int64_t index) const {
    return static_cast<T*>(address(buffer, index));
  }

  // Calls `compute` with each member, which takes so many multiplications, and the workers that it may use.
  ffi::Error for_each(const Workers& workers, double multiplications,
                      const std::function<void(int64_t, const Workers&)>& compute) const;

 private:
  void* address(const ffi::AnyBuffer& buffer, int64_t index) const;

  Shape shape_;
  size_t axes_;
};

}  // namespace abele
