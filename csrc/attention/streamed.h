// Attention for one token, straight from the cache. Lanes lie along the depth of a head, and the query heads
// that share a head of the cache share each read of it. Memory is kept busy throughout: values are fetched
// while keys are scored, and the next task's keys while values are weighed.
#pragma once

#include "attention/cache.h"
#include "attention/softmax.h"

namespace abele::attention {
namespace {

template <class V>
class Streamed {
  using Floats = typename V::Floats;

  static constexpr int kMaxQueries = 4;
  // A page's last vector of scores may reach past its positions.
  using Weights = float[kStreamedPositions + V::kLanes];

 public:
  static void run(const Problem& problem, int64_t token, int64_t head, Range positions, Partial* partials) {
    for (int64_t first = 0; first < problem.group; first += kMaxQueries) {
      with_constant<kMaxQueries>(smaller(kMaxQueries, problem.group - first), [&](auto count) {
        attend<count.value>(problem, token, head, head * problem.group + first, positions, partials + first);
      });
    }
  }

 private:
  // Rows to prefetch.
  struct Ahead {
    const char* entries;
    int64_t row_bytes;
  };

  static Ahead ahead_at(const Problem& problem, Part part, int64_t head, int64_t position) {
    const Rows rows = rows_at(problem.cache, problem.pages, part, head, position);
    if (rows.scales) {
      for (int64_t row = 0; row < smaller(rows.count, 64); row += kCacheLine / sizeof(float))
        prefetch<kSecondLevel>(rows.scales + row, 0);
    }
    return {rows.entries, problem.cache.depth * size_of(problem.cache.types[part])};
  }

  template <int kQueries>
  static void attend(const Problem& problem, int64_t token, int64_t head, int64_t query_head, Range positions,
                     Partial* partials) {
    const Cache& cache = problem.cache;
    const int64_t count = positions.end - positions.begin, depth = cache.depth;
    const float* queries = problem.queries + (token * cache.heads * problem.group + query_head) * depth;
    const Range visible = visible_to(problem, token);

    alignas(Floats) Weights weights[kQueries];
    with_entry(cache.types[kKeys], [&](auto entry) {
      for_each_page(problem, kKeys, head, positions, [&](const Rows& keys, int64_t before) {
        const Ahead values = ahead_at(problem, kValues, head, positions.begin + before);
        score<kQueries, decltype(entry)>(queries, keys, depth, problem.scoring.scale * kLog2E, values, weights,
                                         before);
      });
    });
    for (int q = 0; q < kQueries; ++q) {
      adjust(weights[q], count, problem.scoring, query_head + q, visible.end - 1 - positions.begin);
      exponentiate(weights[q], count, partials[q]);
      __builtin_memset(partials[q].weighted, 0, depth * sizeof(float));
    }

    // This thread's next task is likely to be the positions that follow, or the next head's first.
    const bool is_last = positions.end == visible.end;
    const int64_t next_head = smaller(head + is_last, cache.heads - 1);
    const int64_t next = is_last ? visible.begin : positions.end;
    with_entry(cache.types[kValues], [&](auto entry) {
      for_each_page(problem, kValues, head, positions, [&](const Rows& values, int64_t before) {
        for (int q = 0; values.scales && q < kQueries; ++q) {
          for (int64_t row = 0; row < values.count; ++row) weights[q][before + row] *= values.scales[row];
        }
        const Ahead keys = ahead_at(problem, kKeys, next_head, smaller(next + before, visible.end - 1));
        constexpr int kVectors = kQueries * 5 < V::kRegisters ? 4 : 2;
        for (int64_t d = 0; d < depth; d += kVectors * V::kLanes) {
          with_constant<kVectors>(smaller(kVectors, (depth - d) / V::kLanes), [&](auto vectors) {
            weigh<kQueries, vectors.value, decltype(entry)>(weights, before, values, depth, d, keys, partials);
          });
        }
      });
    });
  }

  // Each query's scores for the keys of one page, which are written from `before` on.
  template <int kQueries, class Entry>
  static void score(const float* queries, const Rows keys, int64_t depth, float factor, const Ahead values,
                    Weights* scores, int64_t before) {
    constexpr int kTogether = kQueries * 5 < V::kRegisters ? 4 : 2;
    const Entry* entries = reinterpret_cast<const Entry*>(keys.entries);
    for (int64_t first = 0; first < keys.count; first += V::kLanes) {
      Floats products[kQueries][V::kLanes];
      for (int key = 0; key < V::kLanes; key += kTogether) {
        const int64_t row = first + key;
        for (int64_t byte = 0; byte < kTogether * values.row_bytes; byte += kCacheLine)
          prefetch<kSecondLevel>(values.entries, row * values.row_bytes + byte);
        Floats sums[kQueries][kTogether] = {};
        for (int64_t d = 0; d < depth; d += V::kLanes) {
          ABELE_UNROLL
          for (int k = 0; k < kTogether; ++k) {
            const Floats part = load_entries<V>(entries + smaller(row + k, keys.count - 1) * depth + d);
            ABELE_UNROLL
            for (int q = 0; q < kQueries; ++q) {
              sums[q][k] = V::multiply_add(part, load<Floats>(queries + q * depth + d), sums[q][k]);
            }
          }
        }
        ABELE_UNROLL
        for (int i = 0; i < kQueries * kTogether; ++i)
          products[i / kTogether][key + i % kTogether] = sums[i / kTogether][i % kTogether];
      }
      Floats factors = V::broadcast(factor);
      if (keys.scales)
        factors *= Floats(V::load_first(keys.scales + first, smaller(V::kLanes, keys.count - first)));
      for (int q = 0; q < kQueries; ++q) store(scores[q] + before + first, sum_each(products[q]) * factors);
    }
  }

  // Lane i is the sum of the lanes of vectors[i].
  static ABELE_INLINE Floats sum_each(const Floats* vectors) {
    Floats sums[V::kLanes];
    ABELE_UNROLL
    for (int i = 0; i < V::kLanes; ++i) sums[i] = vectors[i];
    ABELE_UNROLL
    for (int count = V::kLanes / 2; count > 0; count /= 2) {
      ABELE_UNROLL
      for (int i = 0; i < count; ++i) sums[i] = add_neighbours(sums[2 * i], sums[2 * i + 1]);
    }
    return sums[0];
  }

  // The sums of the pairs of lanes of `a`, and then of `b`.
  static ABELE_INLINE Floats add_neighbours(Floats a, Floats b) {
#ifdef __clang__
    Floats sums;
    ABELE_UNROLL
    for (int i = 0; i < V::kLanes / 2; ++i) {
      sums[i] = a[2 * i] + a[2 * i + 1];
      sums[V::kLanes / 2 + i] = b[2 * i] + b[2 * i + 1];
    }
    return sums;
#else
    const typename V::Ints even = 2 * lane_numbers<V>();
    return __builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, even + 1);
#endif
  }

  // Caps and biases scores, of which the first lies `distance` before the token, and hides those past `count`.
  static void adjust(float* scores, int64_t count, const Scoring& scoring, int64_t query_head,
                     int32_t distance) {
    if (scoring.soft_cap || scoring.slopes) {
      const float slope = scoring.slopes ? scoring.slopes[query_head] * kLog2E : 0;
      for (int32_t i = 0; i < count; i += V::kLanes) {
        Floats score = load<Floats>(scores + i);
        if (scoring.soft_cap) score = capped<V>(score, scoring.soft_cap * kLog2E);
        store(scores + i, score - slope * to_floats<V>(distance - i - lane_numbers<V>()));
      }
    }
    store(scores + count, V::broadcast(kHidden));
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

  // Adds kVectors of the values of one page, from `d` on.
  template <int kQueries, int kVectors, class Entry>
  static ABELE_INLINE void weigh(const Weights* weights, int64_t before, const Rows values, int64_t depth,
                                 int64_t d, const Ahead keys, Partial* partials) {
    const Entry* entries = reinterpret_cast<const Entry*>(values.entries) + d;
    const int64_t first_byte = d * keys.row_bytes / depth;
    const bool has_two_lines = kVectors * V::kLanes * keys.row_bytes > kCacheLine * depth;
    Floats sums[kQueries][kVectors] = {};
    for (int64_t row = 0; row < values.count; ++row) {
      prefetch<kSecondLevel>(keys.entries, row * keys.row_bytes + first_byte);
      if (has_two_lines) prefetch<kSecondLevel>(keys.entries, row * keys.row_bytes + first_byte + kCacheLine);
      ABELE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats part = load_entries<V>(entries + row * depth + v * V::kLanes);
        ABELE_UNROLL
        for (int q = 0; q < kQueries; ++q) {
          sums[q][v] = V::multiply_add(part, V::broadcast(weights[q][before + row]), sums[q][v]);
        }
      }
    }
    ABELE_UNROLL
    for (int i = 0; i < kQueries * kVectors; ++i) {
      float* target = partials[i / kVectors].weighted + d + i % kVectors * V::kLanes;
      store(target, load<Floats>(target) + sums[i / kVectors][i % kVectors]);
    }
  }
};

}  // namespace
}  // namespace abele::attention
