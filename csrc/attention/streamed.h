// Attention for one token, straight from the cache. Lanes lie along the depth of a head.
#pragma once

#include "attention/cache.h"
#include "attention/softmax.h"

namespace abele::attention {
namespace {

template <class V>
class Streamed {
  using Floats = typename V::Floats;

  static constexpr int kMaxQueries = 4;
  using Weights = float[kStreamedPositions];

 public:
  static void run(const Problem& problem, int64_t token, int64_t head, Range positions, Partial* partials) {
    const float* queries =
        problem.queries + (token * problem.cache_heads + head) * problem.group * problem.depth;
    for (int64_t first = 0; first < problem.group; first += kMaxQueries) {
      with_constant<kMaxQueries>(smaller(kMaxQueries, problem.group - first), [&](auto count) {
        const auto routine =
            problem.half_precision ? attend<count.value, uint16_t> : attend<count.value, float>;
        routine(problem, queries + first * problem.depth, head, positions, problem.start + token,
                partials + first);
      });
    }
  }

 private:
  template <int kQueries, class Entry>
  static void attend(const Problem& problem, const float* queries, int64_t head, Range positions,
                     int64_t last_position, Partial* partials) {
    const int64_t count = positions.end - positions.begin, depth = problem.depth;
    const Entry* keys = cache_row<Entry>(problem, problem.keys, head, positions.begin);
    const Entry* values = cache_row<Entry>(problem, problem.values, head, positions.begin);

    alignas(Floats) Weights weights[kQueries];
    for (int64_t first = 0; first < count; first += V::kLanes) {
      score<kQueries>(queries, keys + first * depth, values + first * depth,
                      smaller(V::kLanes, count - first), depth, first, weights);
    }
    for (int q = 0; q < kQueries; ++q) exponentiate(weights[q], count, partials[q]);

    // The positions that follow are likely to be this thread's next task.
    const int64_t next_keys =
        (positions.end > last_position ? problem.capacity - positions.begin : count) * depth;
    constexpr int kVectors = kQueries * 5 < V::kRegisters ? 4 : 2;
    for (int64_t d = 0; d < depth; d += kVectors * V::kLanes) {
      with_constant<kVectors>(smaller(kVectors, (depth - d) / V::kLanes), [&](auto vectors) {
        weigh<kQueries, vectors.value>(weights, values, count, depth, d, partials, [&](int64_t entry) {
          prefetch<kSecondLevel>(keys, (next_keys + entry) * sizeof(Entry));
        });
      });
    }
  }

  // One vector of scores for each query, from the `count` keys that begin at position `first`.
  template <int kQueries, class Entry>
  static ABELE_INLINE void score(const float* queries, const Entry* keys, const Entry* values, int64_t count,
                                 int64_t depth, int64_t first, Weights* scores) {
    constexpr int kKeys = kQueries * 5 < V::kRegisters ? 4 : 2;
    const int64_t row_bytes = depth * sizeof(Entry);
    Floats products[kQueries][V::kLanes];
    for (int key = 0; key < V::kLanes; key += kKeys) {
      for (int64_t byte = key * row_bytes; byte < (key + kKeys) * row_bytes; byte += kCacheLine) {
        prefetch(keys, byte + 16 * row_bytes);
        prefetch(values, byte);
      }
      Floats sums[kQueries][kKeys] = {};
      for (int64_t d = 0; d < depth; d += V::kLanes) {
        ABELE_UNROLL
        for (int k = 0; k < kKeys; ++k) {
          const Floats entries = load_entries<V>(keys + smaller(key + k, count - 1) * depth + d);
          ABELE_UNROLL
          for (int q = 0; q < kQueries; ++q) {
            sums[q][k] = V::multiply_add(entries, load<Floats>(queries + q * depth + d), sums[q][k]);
          }
        }
      }
      ABELE_UNROLL
      for (int i = 0; i < kQueries * kKeys; ++i)
        products[i / kKeys][key + i % kKeys] = sums[i / kKeys][i % kKeys];
    }
    const auto present = lane_numbers<V>() < static_cast<int32_t>(count);
    for (int q = 0; q < kQueries; ++q) {
      store(scores[q] + first, present ? sum_each(products[q]) * score_factor(depth) : V::broadcast(kHidden));
    }
  }

  // Lane i is the sum of the lanes of vectors[i].
  static ABELE_INLINE Floats sum_each(const Floats* vectors) {
    Floats sums = {};
    ABELE_UNROLL
    for (size_t byte = 0; byte < sizeof(Floats); byte += 16) {
      typename V::Bits four[4];
      V::load_columns(reinterpret_cast<const char*>(vectors) + byte, sizeof(Floats), four);
      sums += (Floats(four[0]) + Floats(four[1])) + (Floats(four[2]) + Floats(four[3]));
    }
    return sums;
  }

  // Turns scores into weights.
  static void exponentiate(float* scores, int64_t count, Partial& partial) {
    Floats peaks = V::broadcast(kLowestPeak), totals = {};
    for (int64_t i = 0; i < count; i += V::kLanes) peaks = larger(load<Floats>(scores + i), peaks);
    float peak = peaks[0];
    for (int lane = 1; lane < V::kLanes; ++lane) peak = larger<float>(peaks[lane], peak);
    for (int64_t i = 0; i < count; i += V::kLanes) {
      const Floats weights = power_of_two<V>(load<Floats>(scores + i) - peak);
      store(scores + i, weights);
      totals += weights;
    }
    partial.peak = peak;
    partial.total = sum_lanes<V>(totals);
  }

  // Sums kVectors of the values, from `d` on.
  template <int kQueries, int kVectors, class Entry, class FetchAhead>
  static ABELE_INLINE void weigh(const Weights* weights, const Entry* values, int64_t count, int64_t depth,
                                 int64_t d, Partial* partials, const FetchAhead& fetch_ahead) {
    Floats sums[kQueries][kVectors] = {};
    for (int64_t position = 0; position < count; ++position) {
      fetch_ahead(position * depth + d);
      ABELE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats entries = load_entries<V>(values + position * depth + d + v * V::kLanes);
        ABELE_UNROLL
        for (int q = 0; q < kQueries; ++q) {
          sums[q][v] = V::multiply_add(entries, V::broadcast(weights[q][position]), sums[q][v]);
        }
      }
    }
    ABELE_UNROLL
    for (int i = 0; i < kQueries * kVectors; ++i) {
      store(partials[i / kVectors].weighted + d + i % kVectors * V::kLanes, sums[i / kVectors][i % kVectors]);
    }
  }
};

}  // namespace
}  // namespace abele::attention
