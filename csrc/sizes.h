// Arithmetic on sizes and indices.
#pragma once

#include <cstdint>

namespace abele {

constexpr int64_t kCacheLine = 64;

struct Range {
  int64_t begin;
  int64_t end;
};

// Static, for the reason that simd/vector.h gives.
static constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace abele
