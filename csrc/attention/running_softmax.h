// The softmax so far of a vector of queries, each in a lane of its own.
#pragma once

#include "attention/routines.h"
#include "attention/softmax.h"

namespace abele::attention {
namespace {

template <class V>
struct RunningSoftmax {
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;

  Ints first_position = {}, last_position = {};
  Floats slope = {}, peak = {}, total = {};
  Floats decay = {};  // What the last block did to the weights of those before it.

  // Gives a lane to one of the queries that a head of the cache serves.
  ABELE_INLINE void begin(int lane, const Problem& problem, int64_t head, int64_t query) {
    const Range visible = visible_to(problem, query / problem.group);
    const float* slopes = problem.scoring.slopes;
    first_position[lane] = visible.begin;
    last_position[lane] = visible.end - 1;
    slope[lane] = slopes ? slopes[head * problem.group + query % problem.group] * kLog2E : 0;
    peak[lane] = kLowestPeak;
  }

  ABELE_INLINE Ints hides(int32_t position) const {
    return (last_position < position) | (first_position > position);
  }

  // Caps, biases and masks the scores of `count` positions, `stride` vectors apart.
  ABELE_INLINE void adjust(Floats* scores, int stride, int32_t position, int32_t count, float cap) const {
    for (int32_t i = 0; i < count; ++i) {
      Floats& score = scores[i * stride];
      if (cap) score = capped<V>(score, cap);
      score -= slope * to_floats<V>(last_position - (position + i));
      score = hides(position + i) ? V::broadcast(kHidden) : score;
    }
  }

  // Turns such scores into weights.
  ABELE_INLINE void add(Floats* scores, int stride, int32_t count) {
    Floats new_peak = peak, sum = {};
    for (int32_t i = 0; i < count; ++i) new_peak = larger(scores[i * stride], new_peak);
    for (int32_t i = 0; i < count; ++i)
      sum += scores[i * stride] = power_of_two<V>(scores[i * stride] - new_peak);
    decay = power_of_two<V>(peak - new_peak);
    total = V::multiply_add(total, decay, sum);
    peak = new_peak;
  }
};

}  // namespace
}  // namespace abele::attention
