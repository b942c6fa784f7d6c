// Attention for a few tokens, straight from the cache. Lanes lie along the depth of a head, and the queries
// that share a head of the cache share each read of it. The next task's keys and values are fetched
// meanwhile.
#pragma once

#include <type_traits>

#include "attention/cache.h"
#include "attention/lookahead.h"
#include "attention/softmax.h"

namespace abele::attention {
namespace {

template <class V>
class Streamed {
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;
  using Lookahead = std::conditional_t<V::kIsa == Isa::kAvx512, NearLookahead, SpreadLookahead>;

  static constexpr int kMaxQueries = V::kRegisters == 32 ? 4 : 3;
  // A page's last vector of scores may reach past its positions.
  using Weights = float[kStreamedPositions + V::kLanes];

 public:
  static void run(const Problem& problem, Range tokens, int64_t head, Range positions, Partial* partials) {
    const int64_t end = tokens.end * problem.group;
    Lookahead ahead(problem, {head, positions}, visible_to(problem, tokens.begin));
    for (int64_t first = tokens.begin * problem.group, count; first < end; first += count) {
      count = divide_up(end - first, divide_up(end - first, kMaxQueries));
      with_constant<kMaxQueries>(count, [&](auto queries) {
        attend<queries.value>(problem, first, head, positions, ahead, partials + first);
      });
    }
  }

 private:
  template <int kQueries>
  static void attend(const Problem& problem, int64_t first, int64_t head, Range positions, Lookahead& ahead,
                     Partial* partials) {
    const Cache& cache = problem.cache;
    const int64_t count = positions.end - positions.begin, depth = cache.depth;
    const int64_t group = problem.group;
    const float* queries[kQueries];
    for (int q = 0; q < kQueries; ++q) queries[q] = problem.queries + offset_of(problem, head, first + q);

    alignas(Floats) Weights weights[kQueries];
    with_entry(cache.types[kKeys], [&](auto entry) {
      for_each_page(problem, kKeys, head, positions, [&](const Rows& keys, int64_t before) {
        const auto routine = keys.count % V::kLanes ? score<kQueries, decltype(entry), 0>
                             : depth == 64          ? score<kQueries, decltype(entry), 64>
                             : depth == 128         ? score<kQueries, decltype(entry), 128>
                                                    : score<kQueries, decltype(entry), 0>;
        routine(queries, keys, depth, problem.scoring.scale * kLog2E, ahead, weights, before);
      });
    });
    for (int q = 0; q < kQueries; ++q) {
      adjust(weights[q], count, problem.scoring, head * group + (first + q) % group,
             problem.start + (first + q) / group - positions.begin);
      exponentiate(weights[q], count, partials[q]);
      __builtin_memset(partials[q].weighted, 0, depth * sizeof(float));
    }

    with_entry(cache.types[kValues], [&](auto entry) {
      for_each_page(problem, kValues, head, positions, [&](const Rows& values, int64_t before) {
        for (int q = 0; values.scales && q < kQueries; ++q) {
          for (int64_t row = 0; row < values.count; ++row) weights[q][before + row] *= values.scales[row];
        }
        constexpr int kVectors = kQueries == 1 ? 8 : 4;
        for (int64_t d = 0; d < depth; d += kVectors * V::kLanes) {
          with_constant<kVectors>(smaller(kVectors, (depth - d) / V::kLanes), [&](auto vectors) {
            weigh<kQueries, vectors.value, decltype(entry)>(weights, before, values, depth, d, ahead,
                                                            partials);
          });
        }
      });
    });
  }

  // Each query's scores for the keys of one page, which are written from `before` on. A kDepth other than 0
  // is the depth, and promises whole vectors of keys. That spares more work on addresses than the products
  // take.
  template <int kQueries, class Entry, int kDepth>
  static void score(const float* const* queries, const Rows keys, int64_t any_depth, float factor,
                    Lookahead& ahead, Weights* scores, int64_t before) {
    const int64_t depth = kDepth ? kDepth : any_depth;
    const Entry* entries = reinterpret_cast<const Entry*>(keys.entries);
    for (int64_t first = 0; first < keys.count; first += V::kLanes) {
      // Each four lanes have a part of the scores of four keys.
      Floats parts[kQueries][V::kLanes / 4];
#pragma GCC unroll 4
      for (int four = 0; four < V::kLanes / 4; ++four) {
        const Entry* rows[4];
        ABELE_UNROLL
        for (int k = 0; k < 4; ++k) {
          const int64_t row = first + 4 * four + k;
          rows[k] = entries + (kDepth ? row : smaller(row, keys.count - 1)) * depth;
        }
        ahead.fetch(4 * depth * sizeof(Entry));
        Floats sums[kQueries][4] = {};
#pragma GCC unroll 4
        for (int64_t d = 0; d < depth; d += V::kLanes) {
          ABELE_UNROLL
          for (int k = 0; k < 4; ++k) {
            const Floats part = load_entries<V>(rows[k] + d);
            ABELE_UNROLL
            for (int q = 0; q < kQueries; ++q) {
              sums[q][k] = V::multiply_add(part, load<Floats>(queries[q] + d), sums[q][k]);
            }
          }
        }
        ABELE_UNROLL
        for (int q = 0; q < kQueries; ++q)
          parts[q][four] = add_lanes(add_lanes(sums[q][0], sums[q][1]), add_lanes(sums[q][2], sums[q][3]));
      }
      Floats factors = V::broadcast(factor);
      if (keys.scales) {
        factors *= kDepth
                       ? load<Floats>(keys.scales + first)
                       : Floats(V::load_first(keys.scales + first, smaller(V::kLanes, keys.count - first)));
      }
      ABELE_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        ABELE_UNROLL
        for (int count = V::kLanes / 8; count > 0; count /= 2) {
          ABELE_UNROLL
          for (int i = 0; i < count; ++i) parts[q][i] = add_fours(parts[q][2 * i], parts[q][2 * i + 1]);
        }
        store(scores[q] + before + first, parts[q][0] * factors);
      }
    }
  }

  // In each four lanes, the sums of their pairs in `a`, and then in `b`. Shuffles within those are the
  // cheapest.
  static ABELE_INLINE Floats add_lanes(Floats a, Floats b) {
    const Ints lane = lane_numbers<V>();
    return add_picked(a, b, (lane & ~3) + 2 * (lane & 1) + (lane & 2) * (V::kLanes / 2), 1);
  }

  // The sums of the pairs of fours of lanes of `a`, and then of `b`.
  static ABELE_INLINE Floats add_fours(Floats a, Floats b) {
    const Ints lane = lane_numbers<V>();
    return add_picked(a, b, lane + (lane & ~3), 4);
  }

  // Of the lanes of `a` followed by those of `b`, the `first` plus those `apart` further on.
  static ABELE_INLINE Floats add_picked(Floats a, Floats b, Ints first, int apart) {
#ifdef __clang__
    Floats sums;
    ABELE_UNROLL
    for (int i = 0; i < V::kLanes; ++i) {
      const Floats& source = first[i] < V::kLanes ? a : b;
      sums[i] = source[first[i] % V::kLanes] + source[first[i] % V::kLanes + apart];
    }
    return sums;
#else
    return __builtin_shuffle(a, b, first) + __builtin_shuffle(a, b, first + apart);
#endif
  }

  // Caps and biases scores, of which the first lies `distance` before the token, and hides those past
  // `count`.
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
                                 int64_t d, Lookahead& ahead, Partial* partials) {
    const Entry* entries = reinterpret_cast<const Entry*>(values.entries) + d;
    Floats sums[kQueries][kVectors] = {};
    const auto add = [&](int64_t row) __attribute__((always_inline)) {
      ABELE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats part = load_entries<V>(entries + row * depth + v * V::kLanes);
        ABELE_UNROLL
        for (int q = 0; q < kQueries; ++q) {
          sums[q][v] = V::multiply_add(part, V::broadcast(weights[q][before + row]), sums[q][v]);
        }
      }
    };
    int64_t row = 0;
    for (; row + 4 <= values.count; row += 4) {
      ahead.fetch(4 * kVectors * V::kLanes * sizeof(Entry));
      ABELE_UNROLL
      for (int i = 0; i < 4; ++i) add(row + i);
    }
    for (; row < values.count; ++row) add(row);
    ABELE_UNROLL
    for (int i = 0; i < kQueries * kVectors; ++i) {
      float* target = partials[i / kVectors].weighted + d + i % kVectors * V::kLanes;
      store(target, load<Floats>(target) + sums[i / kVectors][i % kVectors]);
    }
  }
};

}  // namespace
}  // namespace abele::attention
