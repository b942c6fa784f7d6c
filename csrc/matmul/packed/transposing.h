// Panels for x @ W, whose lanes are columns of W.
#pragma once

#include "matmul/packed/codes.h"
#include "matmul/rounded/rounding.h"

namespace abele::matmul::packed {
namespace {

template <class V>
void transpose(const Line* columns, Panel& panel, int64_t run) {
  for (int lane = 0; lane < kStripWidth; lane += V::kLanes) {
    typename V::Floats rows[kStripWidth];
    rounded::load_runs<V>(columns[lane], kStripWidth, V::kLanes, kStripWidth, rows);
    for (int row = 0; row < kStripWidth; ++row)
      store(panel.lines[run * kStepColumns + row] + lane, rows[row]);
  }
}

// Each column's 32 weights become levels within kTop of 0. Their bytes are kTop + 1 more, a power of two.
template <class V, int kTop>
void transpose_and_round(const Line* columns, Panel& panel, int64_t run) {
  for (int lane = 0; lane < kStripWidth; lane += V::kLanes) {
    typename V::Floats rows[kStripWidth];
    rounded::load_runs<V>(columns[lane], kStripWidth, V::kLanes, kStripWidth, rows);
    const rounded::Rounder<V> rounder(rows, kStripWidth, kTop);
    store(panel.scales[run] + lane, rounder.step());
    for (int quad = 0; quad < kStepQuads; ++quad) {
      const typename V::Bits bytes = rounder.word(quad) & (2 * kTop + 1) * kEveryByte;
      store(panel.lines[run * kStepQuads + quad] + lane, bytes ^ (kTop + 1) * kEveryByte);
    }
  }
}

}  // namespace
}  // namespace abele::matmul::packed
