// Panels of float weights, and their products with float32 activations.
#pragma once

#include "matmul/packed/rows.h"

namespace abele::matmul::packed {
namespace {

template <class V>
class FloatPanels {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  static constexpr int kPairLanes = 2 * V::kLanes;

 public:
  static constexpr int kMostRows = V::kRegisters * 3 / 8;

  static void multiply(const Block& block) {
    for_row_blocks<kMostRows>(block.rows, [&](auto rows, int64_t first) {
      for (int lane = 0; lane < kStripWidth; lane += kPairLanes)
        multiply_rows<rows.value>(block, first, lane);
    });
  }

  static void expand(const Matrix& matrix, const Panel& panel, int half, int64_t runs, float* lines) {
    const int quads = matrix.run_columns / 4;
    const Floats zero = V::broadcast(matrix.zero);
    const bool has_offsets = matrix.offset_kind != Offsets::kNone;
    for (int64_t run = 0; run < runs; ++run) {
      for (int lane = 0; lane < kTileRows; lane += V::kLanes) {
        const int at = half * kTileRows + lane;
        const Floats scale = load<Floats>(panel.scales[run] + at);
        const Floats offset = has_offsets ? load<Floats>(panel.offsets[run] + at) : Floats{};
        for (int64_t quad = run * quads; quad < (run + 1) * quads; ++quad) {
          const Bits bytes = load<Bits>(panel.lines[quad] + at);
          ABELE_UNROLL
          for (int i = 0; i < 4; ++i) {
            store(lines + (4 * quad + i) * kStripWidth + lane,
                  V::multiply_add(byte(bytes, i) - zero, scale, offset));
          }
        }
      }
    }
  }

 private:
  static ABELE_INLINE Floats byte(Bits bytes, int index) { return to_floats<V>((bytes >> 8 * index) & 0xFF); }

  template <int kRows>
  static __attribute__((noinline)) void multiply_rows(const Block& block, int64_t first, int lane) {
    const FloatChunk* x = static_cast<const FloatChunk*>(block.chunks) + first;
    const Line* lines = block.panel->lines;
    Lookahead ahead = *block.lookahead;
    Floats sums[kRows][2] = {};
    for (int64_t run = 0; run < block.runs; ++run) {
      fetch(ahead);
#pragma GCC unroll 2
      for (int64_t k = run * kStepColumns; k < (run + 1) * kStepColumns; ++k) {
        prefetch(x + kRows, k * kRows * sizeof(float));
        for_grid<kRows, 2>([&](int m, int v) {
          const Floats weights = load<Floats>(lines[k] + lane + v * V::kLanes);
          sums[m][v] = V::multiply_add(weights, V::broadcast(x[m].values[k]), sums[m][v]);
        });
      }
    }
    block.lookahead->next = ahead.next;
    Line* const totals = block.sums + first;
    for_grid<kRows, 2>([&](int m, int v) {
      float* total = totals[m] + lane + v * V::kLanes;
      store(total, load<Floats>(total) + sums[m][v]);
    });
  }
};

}  // namespace
}  // namespace abele::matmul::packed
