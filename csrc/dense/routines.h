// A product of two dense matrices, and the routines of one instruction set that compute parts of it.
// Plain data only: files built for every instruction set include this one.
#pragma once

#include "sizes.h"

namespace abele::dense {

enum class Element { kFloat32, kFloat16, kBfloat16 };

struct Matrix {
  const char* data;
  int64_t stride;  // Elements between stored rows.
  Element element;
  bool transposed;  // Whether the stored rows are the matrix's columns.
};

static constexpr int64_t element_bytes(const Matrix& matrix) {
  return matrix.element == Element::kFloat32 ? 4 : 2;
}

// y (rows, columns) = left (rows, depth) @ right (depth, columns)
struct Problem {
  Matrix left, right;
  float* y;
  int64_t rows, depth, columns;
};

// A block of `right` takes 192 KB as floats, and stays in the second-level cache while every row meets it.
constexpr int64_t kBlockDepth = 256, kBlockColumns = 192;

// Some rows and depths of `left` as floats: for each block of depths, a panel for each tile of rows.
struct Panels {
  float* data;
  Range rows, depths;
};

struct Routines {
  int tile_rows, tile_columns;
  int64_t panel_floats, block_floats;

  // Fills the panels of some rows, which start at a tile, in one block of depths.
  void (*pack)(const Problem&, const Panels&, Range rows, Range depths);

  // Writes the product over the panels' depths to part of y, or adds it if those do not start at 0.
  // `block` is working space.
  void (*blocked)(const Problem&, const Panels&, Range rows, Range columns, float* block);

  // For few rows: writes some columns of y, reading `right` where it lies. `left` is float32 and not
  // transposed.
  void (*streamed)(const Problem&, Range columns);
};

}  // namespace abele::dense
