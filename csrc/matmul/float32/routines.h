// The routines of one instruction set for products in float32.
#pragma once

#include "matmul/product.h"

namespace abele::matmul::float32 {

// Routines for few rows need every lane to lie within one group, and few groups in a chunk.
constexpr int kMinStreamedGroupSize = 16;

// Ranges of y start at multiples of these, so an entry meets the same instructions however y is split.
constexpr int64_t kRowAlignment = 12;
constexpr int64_t kDotAlignment = 4;
constexpr int64_t kTransposedAlignment = 64;
constexpr int64_t kBlockWidth = 128;

// Each writes the given part of y, and nothing else.
struct Routines {
  int lanes;

  // For few rows and 4 bits, transposed. `prepared` has room for 9 vectors per chunk of x.
  void (*prepare_dot)(const Product&, float* prepared);
  void (*dot)(const Product&, const float* prepared, Range columns);

  // For few rows and 4 bits, untransposed. `columns` starts at a whole chunk.
  void (*axpy)(const Product&, Range columns);

  // For few rows and 8 bits, in groups of whole vectors.
  void (*int8_dot)(const Product&, Range columns);

  // For any product.
  void (*blocked)(const Product&, Range rows, Range columns);
};

}  // namespace abele::matmul::float32
