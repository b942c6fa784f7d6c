// Rounding one group of columns of a matrix, with the best of several scales for each row.
// Plain data only: files built for every instruction set include this one.
#pragma once

#include "sizes.h"

namespace abele::quantize {

// Rows come in multiples of this, so that no vector is partial.
constexpr int64_t kRowMultiple = 16;
// How many candidates are tried side by side.
constexpr int kAtOnce = 4;

// Code c of a row stands for `levels[c] * scale + offset`. Columns are rounded in order, column j to the
// value nearest to `targets[j] - sum(feed[j, i] * value[i] for i < j)`, and missing that by r costs
// `costs[j] * r * r`. Each row takes the candidate that costs it least.
struct Group {
  int64_t columns, rows, candidates, level_count;
  const float* targets;  // (columns, rows)
  const float* feed;     // (columns, columns)
  const float* costs;    // (columns)
  const float* levels;   // (level_count), ascending
  const float* scales;   // (candidates, rows)
  const float* offsets;  // (candidates, rows)
  int32_t* choices;      // (rows), written
  int32_t* codes;        // (columns, rows), written
  float* values;         // (columns, rows), written
};

struct Routines {
  // `work` has `columns * kAtOnce * kRowMultiple` floats, aligned for vectors.
  void (*round)(const Group&, float* work);
};

}  // namespace abele::quantize
