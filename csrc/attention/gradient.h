// The gradients of one head's causal attention, a block of queries at a time. The weights are computed again,
// for only the keys that the block sees. Lanes lie along the positions, or for dq along the depth.
#pragma once

#include "attention/routines.h"
#include "attention/softmax.h"

namespace abele::attention {
namespace {

template <class V>
class Gradient {
  using Floats = typename V::Floats;

  static constexpr int kRows = V::kRegisters / 4;
  static_assert(kGradientQueries % kRows == 0 && kGradientAlignment % kRows == 0);

 public:
  static void run(const Backward& head) {
    const int64_t depth = head.depth, pitch = head.pitch;
    alignas(Floats) float q[kGradientQueries * kMaxDepth], dy[kGradientQueries * kMaxDepth];
    float *const weights = head.working, *const dscores = weights + kGradientQueries * pitch;
    for (int64_t first = 0; first < head.tokens; first += kGradientQueries) {
      const int64_t count = smaller(kGradientQueries, head.tokens - first);
      const int64_t rows = divide_up(count, kRows) * kRows;
      const int64_t begin = larger<int64_t>(first + 1 - head.scoring.window, 0) / V::kLanes * V::kLanes;
      const int64_t seen = first + count - begin;
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t token = (first + smaller(row, count - 1)) * head.query_pitch;
        for (int64_t d = 0; d < depth; d += V::kLanes) {
          store(q + row * depth + d, load<Floats>(head.queries + token + d) * head.scoring.scale);
          store(dy + row * depth + d, load<Floats>(head.dy + token + d));
        }
      }

      multiply<false>({q, depth, 1}, {head.keys_by_depth + begin, pitch}, {rows, depth, seen}, weights,
                      pitch);
      multiply<false>({dy, depth, 1}, {head.values_by_depth + begin, pitch}, {rows, depth, seen}, dscores,
                      pitch);
      for (int64_t row = 0; row < count; ++row) {
        through_softmax(head.scoring, first + row - begin, seen, weights + row * pitch, dscores + row * pitch,
                        dscores + kGradientQueries * pitch);
      }
      multiply<true>({dy, 1, depth}, {weights, pitch}, {depth, count, seen}, head.dvalues + begin, pitch);
      multiply<true>({q, 1, depth}, {dscores, pitch}, {depth, count, seen}, head.dkeys + begin, pitch);
      float* const dq = q;
      multiply<false>({dscores, pitch, 1}, {head.keys + begin * head.key_pitch, head.key_pitch},
                      {rows, seen, depth}, dq, depth);
      for (int64_t row = 0; row < count; ++row) {
        for (int64_t d = 0; d < depth; d += V::kLanes) {
          store(head.dqueries + (first + row) * head.query_pitch + d,
                load<Floats>(dq + row * depth + d) * head.scoring.scale);
        }
      }
    }
  }

 private:
  struct Left {
    const float* data;
    int64_t row_stride, step_stride;
  };
  struct Right {
    const float* data;
    int64_t pitch;
  };
  struct Extents {
    int64_t rows, steps, columns;
  };

  // Rows come in whole blocks, and columns are rounded up to whole vectors.
  template <bool kAdds>
  static __attribute__((noinline)) void multiply(const Left left, const Right right, const Extents extents,
                                                 float* result, int64_t pitch) {
    for (int64_t column = 0, vectors; column < extents.columns; column += vectors * V::kLanes) {
      const int64_t remaining = divide_up(extents.columns - column, V::kLanes);
      vectors = divide_up(remaining, divide_up(remaining, kTileVectors));
      with_constant<kTileVectors>(vectors, [&](auto width) {
        for (int64_t row = 0; row < extents.rows; row += kRows) {
          multiply_tile<width.value, kAdds>(
              {left.data + row * left.row_stride, left.row_stride, left.step_stride},
              {right.data + column, right.pitch}, extents.steps, result + row * pitch + column, pitch);
        }
      });
    }
  }

  template <int kVectors, bool kAdds>
  static ABELE_INLINE void multiply_tile(Left left, Right right, int64_t steps, float* result,
                                         int64_t pitch) {
    Floats sums[kRows][kVectors] = {};
    for (; steps > 0; --steps, left.data += left.step_stride, right.data += right.pitch) {
      ABELE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats factor = V::broadcast(left.data[r * left.row_stride]);
        ABELE_UNROLL
        for (int v = 0; v < kVectors; ++v)
          sums[r][v] = V::multiply_add(factor, load<Floats>(right.data + v * V::kLanes), sums[r][v]);
      }
    }
    ABELE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      ABELE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* const target = result + r * pitch + v * V::kLanes;
        store(target, kAdds ? load<Floats>(target) + sums[r][v] : sums[r][v]);
      }
    }
  }

  // Turns a query's scores into weights, and the weights' gradients into the scores'. It is at `position`.
  static void through_softmax(const Scoring scoring, int32_t position, int32_t count, float* scores,
                              float* gradients, float* steepness) {
    const float slope = *scoring.slopes;
    const int32_t window = smaller(scoring.window, count);
    Floats peaks = V::broadcast(kLowestPeak), totals = {}, weighted = {};
    for (int32_t i = 0; i < count; i += V::kLanes) {
      const typename V::Ints distance = position - i - lane_numbers<V>();
      Floats score = load<Floats>(scores + i);
      if (scoring.soft_cap) {
        const Floats tanh = capped<V>(score / scoring.soft_cap, 1);
        store(steepness + i, 1 - tanh * tanh);
        score = tanh * scoring.soft_cap;
      }
      score = (score - slope * to_floats<V>(distance)) * kLog2E;
      score = typename V::Bits(distance) < uint32_t(window) ? score : V::broadcast(kHidden);
      store(scores + i, score);
      peaks = larger(score, peaks);
    }
    float peak = peaks[0];
    for (int lane = 1; lane < V::kLanes; ++lane) peak = larger<float>(peaks[lane], peak);
    for (int32_t i = 0; i < count; i += V::kLanes) {
      const Floats weight = power_of_two<V>(load<Floats>(scores + i) - peak);
      store(scores + i, weight);
      totals += weight;
      weighted = V::multiply_add(weight, load<Floats>(gradients + i), weighted);
    }
    const float share = 1 / sum_lanes<V>(totals), mean = sum_lanes<V>(weighted) * share;
    for (int32_t i = 0; i < count; i += V::kLanes) {
      const Floats weight = load<Floats>(scores + i) * share;
      const Floats gradient = weight * (load<Floats>(gradients + i) - mean);
      store(scores + i, weight);
      store(gradients + i, scoring.soft_cap ? gradient * load<Floats>(steepness + i) : gradient);
    }
  }
};

}  // namespace
}  // namespace abele::attention
