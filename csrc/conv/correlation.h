// A Correlation, in blocks of rows by vectors of positions that stay in registers.
#pragma once

#include "conv/routines.h"
#include "simd/vector.h"

namespace abele::conv {
namespace {

template <class V>
class Correlator {
 public:
  static void run(const Correlation& all) {
    // Blocks of nearly equal height, because a short one cannot keep the multipliers busy.
    const int64_t blocks = divide_up(all.rows, kMostRows);
    const int64_t height = all.rows / blocks, taller_blocks = all.rows % blocks;
    const int64_t width = widest(height + (taller_blocks > 0));
    const int64_t steps = divide_up(all.step_count, divide_up(all.step_count, kMostSteps));
    Correlation part = all;
    for (int64_t step = 0; step < all.step_count; step += steps, part.add = true) {
      part.steps = all.steps + step;
      part.step_count = smaller(steps, all.step_count - step);
      for (int64_t vector = 0, vectors; vector < all.vectors; vector += vectors) {
        // Nor can a single vector.
        const int64_t left = all.vectors - vector;
        vectors = left == width + 1 && width > 2 ? width - 1 : smaller(width, left);
        for (int64_t block = 0, row = 0; block < blocks; ++block) {
          const int64_t rows = height + (block < taller_blocks);
          with_constant<kMostRows>(rows, [&](auto r) {
            with_constant<widest(r.value)>(vectors, [&](auto v) {
              multiply<decltype(r)::value, decltype(v)::value>(part, row, vector * V::kLanes);
            });
          });
          row += rows;
        }
      }
    }
  }

 private:
  using Floats = typename V::Floats;

  static constexpr int kMostRows = V::kRegisters == 32 ? 8 : 6;
  // The data that a block reads stays in the first-level cache for the blocks of later rows.
  static constexpr int64_t kMostSteps = V::kLanes == 16 ? 128 : 256;

  static constexpr int widest(int64_t rows) {
    if (rows <= 2) return 8 / rows;
    return V::kRegisters == 32 || rows <= 4 ? 3 : 2;
  }

  template <int kRows, int kVectors>
  __attribute__((noinline)) static void multiply(const Correlation& part, int64_t row, int64_t position) {
    const float* weights[kRows];
    ABELE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      weights[r] = part.weights + (row + r) * part.weight_pitch;
      // Or the compiler adds the pitch again at every step.
      asm("" : "+r"(weights[r]));
    }
    const float* data = part.data + position;
    asm("" : "+r"(data));
    float* const target = part.sums + row * part.sum_pitch + position;
    const int64_t pitch = part.sum_pitch;

    Floats sums[kRows][kVectors];
    ABELE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      ABELE_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Floats{};
      if constexpr (kRows > 2) prefetch(target + r * pitch, 0);
    }
    const Step* const end = part.steps + part.step_count;
#pragma GCC unroll 4
    for (const Step* step = part.steps; step != end; ++step) {
      const int64_t weight_offset = step->weight, data_offset = step->data;
      Floats x[kVectors];
      ABELE_UNROLL
      for (int v = 0; v < kVectors; ++v) x[v] = load<Floats>(data + data_offset + v * V::kLanes);
      ABELE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats weight = V::broadcast(weights[r][weight_offset]);
        ABELE_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = V::multiply_add(weight, x[v], sums[r][v]);
      }
    }

    const bool add = part.add;
    ABELE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      ABELE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* const sum = target + r * pitch + v * V::kLanes;
        store(sum, add ? load<Floats>(sum) + sums[r][v] : sums[r][v]);
      }
    }
  }
};

}  // namespace
}  // namespace abele::conv
