// The small routines that products with packed matrices are made of, for one instruction set and format.
// Plain data only: files built for every instruction set include this one.
//
// A product is cut into strips of 32 outputs, and its depth into chunks. A chunk of a strip's weights is
// unpacked into a panel, which stays in the first-level cache while the rows of x meet it. A lane is always
// an output, so nothing is summed across lanes, and a row's result does not depend on the other rows.
#pragma once

#include "matmul/packed/matrix.h"

namespace abele::matmul::packed {

constexpr int kStripWidth = 2 * kTileRows;
constexpr int kChunkRuns = 16;
constexpr int kPanelLines = kChunkRuns * kStepQuads;

using Line = float[kStripWidth];

struct alignas(kCacheLine) Panel {
  // Each is a quad of bytes, or one column of float weights that need no scales.
  Line lines[kPanelLines];
  Line scales[kChunkRuns], offsets[kChunkRuns];
};

// A chunk of a row of x, where each run is whole multiples of a step.
struct RoundedChunk {
  uint32_t quads[kStepQuads][kChunkRuns];
  float steps[kChunkRuns];
  uint32_t corrections[kChunkRuns];  // A sum starts here, which takes `zero` off the bytes.
  float sums[kChunkRuns];            // What the offsets multiply.
};

// The same without rounding, for a panel of floats.
struct FloatChunk {
  float values[kPanelLines];
};

// What the bytes of a panel are: `zero` more than levels that run from `-below` to `above`.
struct Levels {
  int zero, below, above;
  bool are_signed;
};

// Weights that will be needed soon. Routines fetch some of them with each step or run that they work on.
struct Lookahead {
  uintptr_t next, end;
  int64_t pace;  // In bytes.
};

// One chunk of some rows of x times a panel, added to their sums.
struct Block {
  const Panel* panel;
  const void* chunks;
  Line* sums;
  int64_t rows, runs;
  bool has_offsets;
  Lookahead* lookahead;
};

using Multiply = void(const Block&);
// Fills the lines for some steps of a tile. They begin at `lines`, which is in either half of a panel.
using Unpack = void(const Matrix&, const char* codes, int64_t steps, float* lines);

struct Kernels {
  // At least how often a product of so many rows fetches from its lookahead, for each run.
  int64_t (*fetches)(int64_t rows);

  // For panels of floats.
  Unpack* unpack;
  Multiply* multiply_floats;

  // For rounded activations. The instruction set may want other bytes.
  Levels levels;
  Unpack* unpack_for_rounded;
  Multiply* multiply_rounded;
  // Writes `terms` chunks, each of what those before it left out. `x` is a whole chunk.
  void (*round)(const float* x, int64_t runs, int run_columns, const Levels&, int terms, RoundedChunk*);
  // For few rows: multiplies one tile straight from its codes. The first half of the panel has its scales.
  void (*stream)(const Matrix&, const char* codes, const Block&);

  // Fills one half of a panel's scales and offsets, for some runs of a tile.
  void (*read_scales)(const Matrix&, const char* tile, Range runs, Panel&, int half);
  // A line of floats for each column of half a panel of bytes, at `lines`.
  void (*expand)(const Matrix&, const Panel&, int half, int64_t runs, float* lines);

  // For x @ W, where a scale changes along the sum. Each takes 32 lines of float weights, one for each
  // column, and writes them as a run of a panel whose lanes are the columns: as they are, or rounded again.
  void (*transpose)(const Line*, Panel&, int64_t run);
  void (*transpose_and_round)(const Line*, Panel&, int64_t run);
  Levels transposed_levels;
  Multiply* multiply_transposed;
};

struct Routines {
  Kernels (*choose)(const Matrix&);
};

}  // namespace abele::matmul::packed
