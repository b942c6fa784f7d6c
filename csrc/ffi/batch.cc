#include "ffi/batch.h"

#include <atomic>
#include <new>

namespace abele {

bool Batch::fits(const ffi::AnyBuffer& operand, size_t rank) const {
  const Shape shape = operand.dimensions();
  if (shape.size() != axes_ + rank) return false;
  for (size_t axis = 0; axis < axes_; ++axis) {
    if (shape[axis] != 1 && shape[axis] != shape_[axis]) return false;
  }
  return true;
}

int64_t Batch::count() const {
  int64_t count = 1;
  for (size_t axis = 0; axis < axes_; ++axis) count *= shape_[axis];
  return count;
}

void* Batch::address(const ffi::AnyBuffer& buffer, int64_t index) const {
  const Shape shape = buffer.dimensions();
  int64_t stride = ffi::ByteWidth(buffer.element_type()), offset = 0;
  for (size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
    if (axis >= axes_) continue;
    if (shape[axis] != 1) offset += index % shape_[axis] * stride;
    index /= shape_[axis];
  }
  return static_cast<char*>(buffer.untyped_data()) + offset;
}

ffi::Error Batch::for_each(const Workers& workers, double multiplications,
                           const std::function<void(int64_t, const Workers&)>& compute) const {
  // With a member for every thread, it is cheaper to hand out whole members than to split each.
  const bool whole_members = count() >= workers.count();
  const Workers outer = whole_members ? workers.enough_for(multiplications * count()) : Workers();
  const Workers inner = whole_members ? Workers() : workers.enough_for(multiplications);
  std::atomic<bool> out_of_memory = false;
  outer.for_each(count(), [&](int64_t index) {
    try {
      compute(index, inner);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  });
  if (out_of_memory) return {ffi::ErrorCode::kResourceExhausted, "no memory for a kernel's working space"};
  return ffi::Error::Success();
}

}  // namespace abele
