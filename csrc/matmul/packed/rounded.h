// Products of bytes. A run's are summed exactly, as integers, and then scaled and added in float32. One row
// and many add the same numbers in the same order.
#pragma once

#include "matmul/packed/codes.h"
#include "matmul/packed/rows.h"

namespace abele::matmul::packed {
namespace {

// A run has kQuads quads. With kSigned the weights' bytes are signed, which is slower but takes any size.
template <class V, int kQuads, bool kSigned>
class Rounded {
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;
  using Bits = typename V::Bits;
  using Sums = typename V::Sums;

  static constexpr bool kHasManyRegisters = V::kRegisters == 32;
  static constexpr int kStepRuns = kStepQuads / kQuads;
  static constexpr int kMostRows = kHasManyRegisters ? 6 : 4;

 public:
  static void multiply(const Block& block) {
    for_row_blocks<kMostRows>(block.rows, [&](auto rows, int64_t first) {
      for (int lane = 0; lane < kStripWidth; lane += 2 * V::kLanes)
        multiply_rows<rows.value>(block, first, lane);
    });
  }

  template <class Codes>
  static void stream(const Matrix& matrix, const char* step, const Block& block) {
    (block.rows == 1 ? stream_one<Codes> : stream_few<Codes>)(matrix, step, block);
  }

 private:
  // The float sums of some rows and vectors, in registers if there are enough.
  template <int kRows, int kVectors, bool kInRegisters>
  class Totals {
   public:
    ABELE_INLINE Totals(Line* lines, int lane) : memory_(lines[0] + lane) {
      if (kInRegisters) for_grid<kRows, kVectors>([&](int m, int v) { held_[m][v] = in_memory(m, v); });
    }

    ABELE_INLINE ~Totals() {
      if (kInRegisters) for_grid<kRows, kVectors>([&](int m, int v) { in_memory(m, v) = held_[m][v]; });
    }

    ABELE_INLINE void add(int m, int v, Floats a, Floats b) {
      if constexpr (kInRegisters) {
        held_[m][v] = V::multiply_add(a, b, held_[m][v]);
      } else {
        in_memory(m, v) = V::multiply_add(a, b, in_memory(m, v));
      }
    }

   private:
    ABELE_INLINE Floats& in_memory(int m, int v) {
      return reinterpret_cast<Floats*>(memory_ + m * kStripWidth)[v];
    }

    float* memory_;
    Floats held_[kRows][kVectors];
  };

  // Calls `body(step, run)` with each step's codes and first run.
  template <class Codes, class Body>
  static ABELE_INLINE void for_steps(const char* step, const Block& block, const Body& body) {
    const int64_t runs = block.runs, pace = block.lookahead->pace;
    uintptr_t ahead = block.lookahead->next;
    for (int64_t run = 0; run < runs; run += kStepRuns, step += Codes::kStepBytes, ahead += pace) {
      ABELE_UNROLL
      for (int byte = 0; byte < Codes::kStepBytes + kStepRuns * kCacheLine; byte += kCacheLine)
        prefetch(nullptr, ahead + byte);
      body(step, run);
    }
    block.lookahead->next = ahead;
  }

  template <class Codes>
  static __attribute__((flatten)) void stream_one(const Matrix& matrix, const char* first_step,
                                                  const Block& shared) {
    constexpr int kVectors = kTileRows / V::kLanes;
    const Block block = shared;
    const Codes codes(matrix);
    Totals<1, kVectors, true> totals(block.sums, 0);
    for_steps<Codes>(first_step, block, [&](const char* step, int64_t run) {
      ABELE_UNROLL
      for (int part = 0; part < kStepRuns; ++part) {
        const auto weights = [&](int quad, int v) {
          return codes(step + v * sizeof(Bits), part * kQuads + quad);
        };
        add_run(weights, block, 0, run + part, 0, totals);
      }
    });
  }

  // A run's codes wait in registers while the rows meet them.
  template <class Codes>
  static __attribute__((flatten)) void stream_few(const Matrix& matrix, const char* first_step,
                                                  const Block& shared) {
    constexpr int kRows = kHasManyRegisters ? 4 : 2;
    const Block block = shared;
    const Codes codes(matrix);
    for_steps<Codes>(first_step, block, [&](const char* step, int64_t run) {
#pragma GCC unroll 1
      for (int lane = 0; lane < kTileRows; lane += V::kLanes) {
        ABELE_UNROLL
        for (int part = 0; part < kStepRuns; ++part) {
          Bits bytes[kQuads];
          ABELE_UNROLL
          for (int quad = 0; quad < kQuads; ++quad)
            bytes[quad] = codes(step + 4 * lane, part * kQuads + quad);
          const auto add = [&](auto count, int64_t row) {
            Totals<count.value, 1, false> totals(block.sums + row, lane);
            add_run([&](int quad, int) { return bytes[quad]; }, block, row, run + part, lane, totals);
          };
          int64_t row = 0;
          for (; row + kRows <= block.rows; row += kRows) add(Constant<kRows>(), row);
#pragma GCC unroll 1
          for (; row < block.rows; ++row) add(Constant<1>(), row);
        }
      }
    });
  }

  template <int kRows>
  static __attribute__((noinline, flatten)) void multiply_rows(const Block& shared, int64_t first, int lane) {
    const Block block = shared;
    Lookahead ahead = *block.lookahead;
    Totals<kRows, 2, kHasManyRegisters> totals(block.sums + first, lane);
    for (int64_t run = 0; run < block.runs; ++run) {
      fetch(ahead);
      // The next rows' chunks, a sixteenth with each run.
      constexpr int kShare = kRows * sizeof(RoundedChunk) / kChunkRuns;
      ABELE_UNROLL
      for (int byte = 0; byte < kShare; byte += kCacheLine) {
        prefetch(block.chunks, (first + kRows) * sizeof(RoundedChunk) + run * kShare + byte);
      }
      const auto weights = [&](int quad, int v) {
        return load<Bits>(block.panel->lines[run * kQuads + quad] + lane + v * V::kLanes);
      };
      add_run(weights, block, first, run, lane, totals);
    }
    block.lookahead->next = ahead.next;
  }

  template <int kRows, int kVectors, bool kInRegisters, class Weights>
  static ABELE_INLINE void add_run(const Weights& weights, const Block& block, int64_t first, int64_t run,
                                   int lane, Totals<kRows, kVectors, kInRegisters>& totals) {
    const RoundedChunk* x = static_cast<const RoundedChunk*>(block.chunks) + first;
    Bits sums[kRows][kVectors];
    ABELE_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      Bits bytes[kVectors];
      for_grid<1, kVectors>([&](int, int v) { bytes[v] = weights(quad, v); });
      for_grid<kRows, kVectors>([&](int m, int v) {
        const Bits four = Bits{} + x[m].quads[quad][run];
        const Bits before = quad == 0 ? Bits{} + x[m].corrections[run] : sums[m][v];
        if constexpr (kSigned) {
          sums[m][v] = V::keep(before + Bits(V::signed_products(bytes[v], four)));
        } else {
          sums[m][v] = Bits(V::add_products(Sums(before), bytes[v], four));
        }
      });
    }
    Floats factors[kVectors];
    const auto read = [&](const Line& line) {
      for_grid<1, kVectors>([&](int, int v) { factors[v] = load<Floats>(line + lane + v * V::kLanes); });
    };
    read(block.panel->scales[run]);
    for_grid<kRows, kVectors>([&](int m, int v) {
      const Ints sum = kSigned ? Ints(sums[m][v]) : V::widen(Sums(sums[m][v]));
      totals.add(m, v, to_floats<V>(sum), factors[v] * V::broadcast(x[m].steps[run]));
    });
    if (!block.has_offsets) return;
    read(block.panel->offsets[run]);
    for_grid<kRows, kVectors>(
        [&](int m, int v) { totals.add(m, v, factors[v], V::broadcast(x[m].sums[run])); });
  }
};

}  // namespace
}  // namespace abele::matmul::packed
