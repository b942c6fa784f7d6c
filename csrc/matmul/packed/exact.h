// Products with float32 activations. Few rows convert a panel's bytes as they go; for many, the panel is
// expanded to float weights first.
#pragma once

#include "matmul/packed/codes.h"
#include "matmul/packed/rows.h"

namespace abele::matmul::packed {
namespace {

template <class V>
class Exact {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  static constexpr int kPairLanes = 2 * V::kLanes;

 public:
  static void sum_runs(ExactChunk& chunk, int64_t runs, int run_columns) {
    for (int64_t run = 0; run < runs; ++run) {
      Floats sum = {};
      for (int i = 0; i < run_columns; i += V::kLanes)
        sum += load<Floats>(chunk.values + run * run_columns + i);
      chunk.sums[run] = sum_lanes<V>(sum);
    }
  }

  template <int kQuads>
  static void multiply_bytes(const Block& block) {
    for_row_blocks<V::kRegisters / 4>(block.rows, [&](auto rows, int64_t first) {
      for (int lane = 0; lane < kStripWidth; lane += kPairLanes)
        add_bytes<rows.value>(block, kQuads, first, lane);
    });
  }

  static void multiply_floats(const Block& block) {
    for_row_blocks<V::kRegisters * 3 / 8>(block.rows, [&](auto rows, int64_t first) {
      for (int lane = 0; lane < kStripWidth; lane += kPairLanes) add_floats<rows.value>(block, first, lane);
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
  static __attribute__((noinline)) void add_bytes(const Block& block, int quads, int64_t first, int lane) {
    // Enough independent sums to hide the latency of adding to one.
    constexpr int kChains = kRows == 1 ? 4 : kRows == 2 ? 2 : 1;
    const ExactChunk* x = static_cast<const ExactChunk*>(block.chunks) + first;
    const Panel& panel = *block.panel;
    for (int64_t run = 0; run < block.runs; ++run) {
      fetch(*block.lookahead);
      Floats chains[kChains][kRows][2] = {};
#pragma GCC unroll 1
      for (int64_t quad = run * quads; quad < (run + 1) * quads; ++quad) {
        ABELE_UNROLL
        for (int i = 0; i < 4; ++i) {
          for_grid<kRows, 2>([&](int m, int v) {
            Floats& chain = chains[i % kChains][m][v];
            const Floats weights = byte(load<Bits>(panel.lines[quad] + lane + v * V::kLanes), i);
            chain = V::multiply_add(weights, V::broadcast(x[m].values[4 * quad + i]), chain);
          });
        }
      }
      for_grid<kRows, 2>([&](int m, int v) {
        const int at = lane + v * V::kLanes;
        const Floats x_sum = V::broadcast(x[m].sums[run]);
        Floats total = x_sum * float(-block.zero), sum = load<Floats>(block.sums[first + m] + at);
        ABELE_UNROLL
        for (int i = 0; i < kChains; ++i) total += chains[i][m][v];
        total *= load<Floats>(panel.scales[run] + at);
        if (block.has_offsets) total = V::multiply_add(load<Floats>(panel.offsets[run] + at), x_sum, total);
        store(block.sums[first + m] + at, sum + total);
      });
    }
  }

  template <int kRows>
  static __attribute__((noinline)) void add_floats(const Block& block, int64_t first, int lane) {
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
