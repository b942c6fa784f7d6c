// Products of bytes. A run's are summed exactly, as integers, and then scaled and added in float32. One row
// and many add the same numbers in the same order.
#pragma once

#include "matmul/packed/codes.h"
#include "matmul/packed/rows.h"
#include "matmul/rounded/rounding.h"

namespace abele::matmul::packed {
namespace {

// In place of a number of quads: the weights' bytes are too large to be unsigned.
constexpr int kSignedBytes = 0;

template <class V>
void round_chunk(const float* x, int64_t runs, int run_columns, int zero, RoundedChunk& chunk) {
  for (int64_t run = 0; run < runs; run += V::kLanes) {
    typename V::Floats values[kStepColumns];
    rounded::load_runs<V>(x + run * run_columns, run_columns, V::kLanes, run_columns, values);
    const rounded::Rounder<V> rounder(values, run_columns);
    typename V::Sums sums = {};
    for (int quad = 0; quad < run_columns / 4; ++quad) {
      const typename V::Bits word = rounder.word(quad);
      store(&chunk.quads[quad][run], word);
      sums = V::add_products(sums, typename V::Bits{} + kEveryByte, word);
    }
    store(&chunk.steps[run], rounder.step());
    store(&chunk.corrections[run], V::widen(sums) * -zero);
    store(&chunk.sums[run], to_floats<V>(V::widen(sums)) * rounder.step());
  }
}

// A run has kQuads quads, and the instruction set's sums must be widened after kNarrow of them.
template <class V, int kQuads, int kNarrow>
class Rounded {
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;
  using Bits = typename V::Bits;
  using Sums = typename V::Sums;

  static constexpr bool kSumsAreWide = V::kRegisters == 32;
  static constexpr int kTogether = kNarrow == kSignedBytes ? 1 : kNarrow < kQuads ? kNarrow : kQuads;
  // With 16 registers the float sums stay in memory.
  static constexpr int kMostRows = kSumsAreWide ? 6 : kTogether == kQuads ? 4 : 3;

 public:
  static void multiply(const Block& block) {
    for_row_blocks<kMostRows>(block.rows, [&](auto rows, int64_t first) {
      for (int lane = 0; lane < kStripWidth; lane += 2 * V::kLanes)
        multiply_rows<rows.value>(block, first, lane);
    });
  }

  template <class Codes>
  static void stream(const Matrix& matrix, const char* step, int64_t steps, const Panel& panel,
                     const RoundedChunk& x, float* result, Lookahead& lookahead) {
    constexpr int kVectors = kTileRows / V::kLanes, kStepRuns = kStepQuads / kQuads;
    const Codes codes(matrix);
    const bool has_offsets = matrix.offset_kind != Offsets::kNone;
    Floats sums[1][kVectors];
    ABELE_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[0][v] = load<Floats>(result + v * V::kLanes);
    uintptr_t ahead = lookahead.next;
    const int64_t pace = lookahead.lines;
    for (int64_t run = 0; run < steps * kStepRuns;
         run += kStepRuns, step += Codes::kStepBytes, ahead += pace) {
      ABELE_UNROLL
      for (int byte = 0; byte < Codes::kStepBytes + 2 * kCacheLine; byte += kCacheLine)
        prefetch(nullptr, ahead + byte);
      ABELE_UNROLL
      for (int part = 0; part < kStepRuns; ++part) {
        add_run<1, kVectors>(
            [&](int quad, int v) { return codes(step + v * sizeof(Bits), part * kQuads + quad); }, &x,
            run + part, panel.scales[run + part], has_offsets ? panel.offsets[run + part] : nullptr,
            [&](int m, int v) -> Floats& { return sums[m][v]; });
      }
    }
    lookahead.next = ahead;
    ABELE_UNROLL
    for (int v = 0; v < kVectors; ++v) store(result + v * V::kLanes, sums[0][v]);
  }

 private:
  template <int kRows>
  static __attribute__((noinline)) void multiply_rows(const Block& block, int64_t first, int lane) {
    const RoundedChunk* x = static_cast<const RoundedChunk*>(block.chunks) + first;
    const Panel& panel = *block.panel;
    const int64_t runs = block.runs;
    const bool has_offsets = block.has_offsets;
    Lookahead ahead = *block.lookahead;
    Line* const lines = block.sums + first;
    const auto in_memory = [&](int m, int v) -> Floats& {
      return *reinterpret_cast<Floats*>(lines[m] + lane + v * V::kLanes);
    };
    Floats sums[kRows][2];
    const auto sum = [&](int m, int v) -> Floats& { return kSumsAreWide ? sums[m][v] : in_memory(m, v); };

    if (kSumsAreWide) for_grid<kRows, 2>([&](int m, int v) { sums[m][v] = in_memory(m, v); });
    for (int64_t run = 0; run < runs; ++run) {
      fetch(ahead);
      // The next rows' chunks, a sixteenth with each run.
      constexpr int kShare = kRows * sizeof(RoundedChunk) / kChunkRuns;
      ABELE_UNROLL
      for (int byte = 0; byte < kShare; byte += kCacheLine) prefetch(x + kRows, run * kShare + byte);
      add_run<kRows, 2>(
          [&](int quad, int v) {
            return load<Bits>(panel.lines[run * kQuads + quad] + lane + v * V::kLanes);
          },
          x, run, panel.scales[run] + lane, has_offsets ? panel.offsets[run] + lane : nullptr, sum);
      if (!kSumsAreWide) asm volatile("" ::: "memory");
    }
    if (kSumsAreWide) for_grid<kRows, 2>([&](int m, int v) { in_memory(m, v) = sums[m][v]; });
    block.lookahead->next = ahead.next;
  }

  template <int kRows, int kVectors, class Weights, class Sum>
  static ABELE_INLINE void add_run(const Weights& weights, const RoundedChunk* x, int64_t run,
                                   const float* scales, const float* offsets, const Sum& sum) {
    Ints totals[kRows][kVectors];
    Sums partial[kRows][kVectors];
    ABELE_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      Bits bytes[kVectors];
      ABELE_UNROLL
      for (int v = 0; v < kVectors; ++v) bytes[v] = weights(quad, v);
      for_grid<kRows, kVectors>([&](int m, int v) {
        const Bits four = Bits{} + x[m].quads[quad][run];
        const Ints correction = Ints{} + x[m].corrections[run];
        Ints& total = totals[m][v];
        if constexpr (kNarrow == kSignedBytes) {
          total = (quad == 0 ? correction : total) + V::signed_products(bytes[v], four);
          V::keep(total);
        } else if constexpr (kSumsAreWide) {
          total = V::widen(V::add_products(Sums(quad == 0 ? correction : total), bytes[v], four));
        } else {
          partial[m][v] = V::add_products(quad % kTogether == 0 ? Sums{} : partial[m][v], bytes[v], four);
          if ((quad + 1) % kTogether == 0) {
            total = (quad < kTogether ? correction : total) + V::widen(partial[m][v]);
            V::keep(total);
          }
        }
      });
    }
    for_grid<kRows, kVectors>([&](int m, int v) {
      const Floats factor = load<Floats>(scales + v * V::kLanes) * V::broadcast(x[m].steps[run]);
      sum(m, v) = V::multiply_add(to_floats<V>(totals[m][v]), factor, sum(m, v));
    });
    if (!offsets) return;
    for_grid<kRows, kVectors>([&](int m, int v) {
      sum(m, v) =
          V::multiply_add(load<Floats>(offsets + v * V::kLanes), V::broadcast(x[m].sums[run]), sum(m, v));
    });
  }
};

}  // namespace
}  // namespace abele::matmul::packed
