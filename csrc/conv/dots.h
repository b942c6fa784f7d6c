// Dots, in blocks of rows by columns whose sums stay in registers, a vector each.
#pragma once

#include "conv/elements.h"
#include "conv/routines.h"

namespace abele::conv {
namespace {

template <class V>
class DotProducts {
 public:
  static void run(const Dots& dots) {
    if (dots.rows == 1) return run_one_row(dots);
    for (int64_t column = 0; column < dots.columns; column += kColumnGroup) {
      for (int64_t row = 0; row < dots.rows; row += kMostRows) {
        with_constant<kMostRows>(smaller(kMostRows, dots.rows - row),
                                 [&](auto rows) { multiply<rows.value, kColumnGroup>(dots, row, column); });
      }
    }
  }

 private:
  using Floats = typename V::Floats;

  static constexpr int kMostRows = V::kRegisters == 32 ? 6 : 3;

  // Eight sums at a time hide the latency of an addition. A ninth serves a 3 by 3 kernel in one pass.
  static void run_one_row(const Dots& dots) {
    int64_t column = 0;
    for (; dots.columns - column > 9; column += 8) multiply<1, 8>(dots, 0, column);
    with_constant<9>(dots.columns - column, [&](auto rest) { multiply<1, rest.value>(dots, 0, column); });
  }

  static ABELE_INLINE Four fold(Floats sum) {
    Four folded = {sum[0], sum[1], sum[2], sum[3]};
    ABELE_UNROLL
    for (int i = 4; i < V::kLanes; i += 4) folded += Four{sum[i], sum[i + 1], sum[i + 2], sum[i + 3]};
    return folded;
  }

  static ABELE_INLINE Four add_pairs(Four a, Four b) {
    return Four{a[0], a[2], b[0], b[2]} + Four{a[1], a[3], b[1], b[3]};
  }

  template <int kRows, int kColumns>
  __attribute__((noinline)) static void multiply(const Dots& dots, int64_t row, int64_t column) {
    const float* gradients = dots.gradients + row * dots.gradient_pitch;
    const float* data[kColumns];
    ABELE_UNROLL
    for (int c = 0; c < kColumns; ++c) data[c] = dots.data + dots.offsets[column + c];
    float* const target = dots.sums + row * dots.sum_pitch + column;
    const int64_t pitch = dots.sum_pitch, positions = dots.vectors * V::kLanes;

    constexpr int kRoom = divide_up(kColumns, 4) * 4;
    Floats sums[kRows][kRoom];
    ABELE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      ABELE_UNROLL
      for (int c = 0; c < kRoom; ++c) sums[r][c] = Floats{};
      prefetch(target + r * pitch, kCacheLine);
    }
    int64_t p = 0;
    do {
      Floats dy[kRows];
      ABELE_UNROLL
      for (int r = 0; r < kRows; ++r) dy[r] = load<Floats>(gradients + r * dots.gradient_pitch + p);
      ABELE_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        const Floats x = in_register(load<Floats>(data[c] + p));
        ABELE_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r][c] = V::multiply_add(dy[r], x, sums[r][c]);
      }
    } while ((p += V::kLanes) < positions);

    const bool add = dots.add;
    ABELE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      ABELE_UNROLL
      for (int c = 0; c < kRoom; c += 4) {
        const Four totals = add_pairs(add_pairs(fold(sums[r][c]), fold(sums[r][c + 1])),
                                      add_pairs(fold(sums[r][c + 2]), fold(sums[r][c + 3])));
        float* const sum = target + r * pitch + c;
        write_four(sum, add ? read_four(sum) + totals : totals);
      }
    }
  }
};

}  // namespace
}  // namespace abele::conv
