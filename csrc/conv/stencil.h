// A Stencil. With one channel no other sum can share a read of the data, so the rows of the result do.
#pragma once

#include "conv/elements.h"
#include "conv/routines.h"

namespace abele::conv {
namespace {

template <class V>
class Stenciller {
 public:
  static void run(const Stencil& stencil) {
    with_constant<kTallestStencil / 2>(stencil.height / 2,
                                       [&](auto half) { cover<2 * half.value + 1>(stencil); });
  }

 private:
  using Floats = typename V::Floats;

  // Where blocks overlap, or a vector runs into the next row, the same sums are written twice.
  template <int kHeight>
  static void cover(const Stencil stencil) {
    for (int64_t row = 0; row < stencil.rows; row += kStencilRows) {
      const int64_t start = smaller(row, stencil.rows - kStencilRows) * stencil.pitch;
      for (int64_t column = 0; column < stencil.width; column += V::kLanes) {
        multiply<kHeight>(stencil, start + column);
      }
    }
  }

  template <int kHeight>
  static ABELE_INLINE void multiply(const Stencil& stencil, int64_t position) {
    Floats sums[kStencilRows];
    ABELE_UNROLL
    for (int r = 0; r < kStencilRows; ++r) sums[r] = Floats{};
    const Step *step = stencil.steps, *const end = step + stencil.step_count;
    do {
      Floats weights[kHeight];
      ABELE_UNROLL
      for (int tap = 0; tap < kHeight; ++tap) {
        weights[tap] = V::broadcast(stencil.weights[step->weight + tap * stencil.weight_step]);
      }
      const float* data = stencil.data + position + step->data;
      ABELE_UNROLL
      for (int row = 0; row < kStencilRows + kHeight - 1; ++row) {
        const Floats x = in_register(load<Floats>(data + row * stencil.pitch));
        ABELE_UNROLL
        for (int tap = 0; tap < kHeight; ++tap) {
          const int r = row - tap;
          if (r >= 0 && r < kStencilRows) sums[r] = V::multiply_add(weights[tap], x, sums[r]);
        }
      }
    } while (++step != end);
    ABELE_UNROLL
    for (int r = 0; r < kStencilRows; ++r) store(stencil.sums + position + r * stencil.pitch, sums[r]);
  }
};

}  // namespace
}  // namespace abele::conv
