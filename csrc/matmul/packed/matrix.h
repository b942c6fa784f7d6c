// A packed matrix, whose layout docs/kernels.md defines. Every format of the family is one value of this
// record. Plain data only: files built for every instruction set include this one.
#pragma once

#include "sizes.h"

namespace abele::matmul::packed {

constexpr int kTileRows = 16;
constexpr int kStepColumns = 32;
// A quad is four columns of a tile: 32 bits for each row, which is what one lane multiplies and adds.
constexpr int kStepQuads = kStepColumns / 4;
constexpr int kQuadBytes = 4 * kTileRows;

enum class Offsets { kNone, kAdded, kZeroPoint };
enum class FloatType { kFloat16, kBfloat16, kFloat32 };

// The scales or the offsets of a tile.
struct Field {
  int64_t start, block_start;  // In bytes from the start of the tile.
  int bits;                    // Of a group's integer, or 0 if it has a float.
  int lowest;                  // The integer that is stored as 0.
};

struct Matrix {
  const char* data;
  int64_t rows, columns;
  int64_t tiles, steps, tile_bytes, codes_start;

  int bits;
  bool has_table;
  // A code is read as the byte `table[code]`, or as itself. That is its level plus `zero`, and at most
  // `largest`.
  uint8_t table[16];
  int zero, largest;

  // A run is the columns whose products are summed as integers: a step, or a group if that is shorter.
  int run_columns;
  uint32_t runs_per_group, runs_per_block;
  Offsets offset_kind;
  FloatType float_type;
  Field scales, offsets;
};

}  // namespace abele::matmul::packed
