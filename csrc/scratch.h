#pragma once

#include <memory>

#include "sizes.h"

namespace abele {

// Uninitialised memory for the length of one call, aligned for any vector.
class Scratch {
 public:
  explicit Scratch(int64_t bytes) : lines_(new Line[divide_up(bytes, kCacheLine)]) {}

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };

  std::unique_ptr<Line[]> lines_;
};

}  // namespace abele
