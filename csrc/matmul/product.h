// The product of float32 rows with a quantised matrix.
// Plain data only: files built for every instruction set include this one.
#pragma once

#include "sizes.h"

namespace abele::matmul {

// A row-major matrix whose entries are code * scale + bias. Along a row, every `group_size` entries share
// a scale and a bias; that is a multiple of four.
struct Weights {
  // With 4 bits, codes are unsigned, and four share 16 bits with the first in the top nibble.
  // With 8, they are signed, there is no bias, and the product is always with the transpose.
  int bits;
  const char* codes;
  const void* scale;
  const void* bias;
  bool half_precision;  // Whether scale and bias are float16 rather than float32.
  int64_t rows;
  int64_t columns;
  int64_t groups;  // In each row.
  int64_t group_size;
};

// y (rows, width) is x (rows, depth) times the weights or their transpose.
struct Product {
  const float* x;
  Weights weights;
  bool transposed;
  float* y;
  int64_t rows;
  int64_t depth;
  int64_t width;
};

// A 32-bit lane holds eight 4-bit codes. What a vector holds is a "chunk".
constexpr int kCodesPerLane = 8;

}  // namespace abele::matmul
