#pragma once

#include <memory>

#include "sizes.h"

namespace abele {

// Uninitialised memory for the length of one call, aligned for any vector. It is aligned here, because
// glibc often cannot reuse a block that it aligned itself for the next request of that size.
class Scratch {
 public:
  explicit Scratch(int64_t bytes) : bytes_(new char[bytes + kCacheLine - 1]) {}

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(bytes_.get() + -reinterpret_cast<uintptr_t>(bytes_.get()) % kCacheLine);
  }

 private:
  std::unique_ptr<char[]> bytes_;
};

}  // namespace abele
