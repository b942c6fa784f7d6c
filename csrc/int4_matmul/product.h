// The product of float32 rows with a matrix of 4-bit codes, and the routines that compute parts of it.
// Plain data only: files built for every instruction set include this one.
#pragma once

#include <cstdint>

namespace abele::int4 {

// A row-major matrix whose entries are code * scale + bias. Along a row, every `group_size` entries
// share a scale and a bias, and every four codes share a word, the first in its top nibble.
struct Weights {
  const uint16_t* codes;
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

struct Range {
  int64_t begin;
  int64_t end;
};

// A 32-bit lane holds eight codes, so a vector holds a "chunk" of 8 * lanes.
constexpr int kCodesPerLane = 8;

// `dot` and `axpy` need every lane to lie within one group, and few groups in a chunk.
constexpr int kMinStreamedGroupSize = 16;

// Ranges of y start at multiples of these, so an entry meets the same instructions however y is split.
constexpr int64_t kRowAlignment = 12;
constexpr int64_t kDotAlignment = 4;
constexpr int64_t kTransposedBlockWidth = 64;
constexpr int64_t kUntransposedBlockWidth = 128;

// The routines of one instruction set. Each writes the given part of y, and nothing else.
struct Routines {
  int lanes;

  // For few rows, transposed. `prepared` has room for 9 vectors per chunk of x, aligned as vectors.
  void (*prepare_dot)(const Product&, float* prepared);
  void (*dot)(const Product&, const float* prepared, Range columns);

  // For few rows, untransposed. `columns` starts at a whole chunk.
  void (*axpy)(const Product&, Range columns);

  // For any product.
  void (*blocked)(const Product&, Range rows, Range columns);
};

extern const Routines kAvx512Routines;
extern const Routines kAvx2Routines;
extern const Routines kPortableRoutines;

}  // namespace abele::int4
