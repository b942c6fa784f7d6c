// Attention for a tile of queries, a block of positions at a time. Each lane has a query of its own, so
// the softmax never crosses lanes, and both products broadcast the cache's entries.
#pragma once

#include "attention/cache.h"
#include "attention/running_softmax.h"

namespace abele::attention {
namespace {

template <class V>
class Tiled {
  using Floats = typename V::Floats;
  using Softmax = RunningSoftmax<V>;

  static constexpr int kRows = V::kRegisters / 4;
  static constexpr int kBlockPositions = 32;
  static_assert(kBlockPositions % kRows == 0);

 public:
  static void run(const Problem& problem, int64_t head, Range queries) {
    with_constant<kTileVectors>(divide_up(queries.end - queries.begin, V::kLanes),
                                [&](auto vectors) { attend<vectors.value>(problem, head, queries); });
  }

 private:
  // Some keys or values as float32, padded with zeros to whole tiles in both directions.
  struct Block {
    alignas(Floats) float entries[kBlockPositions * kMaxDepth];
    int64_t stride;

    // The positions up to `end` that follow these are fetched meanwhile.
    void read(const Problem& problem, Part part, int64_t head, Range positions, int64_t end) {
      constexpr int kAlignment = kRows > V::kLanes ? kRows : V::kLanes;
      const int64_t depth = problem.cache.depth, count = positions.end - positions.begin;
      stride = divide_up(depth, kAlignment) * kAlignment;
      const char* ahead =
          rows_at(problem.cache, problem.pages, part, head, smaller(positions.end, end - 1)).entries;
      with_entry(problem.cache.types[part], [&](auto entry) {
        for_each_page(problem, part, head, positions, [&](const Rows& rows, int64_t before) {
          convert<decltype(entry)>(rows, depth, ahead, entries + before * stride);
        });
      });
      __builtin_memset(entries + count * stride, 0,
                       (divide_up(count, kRows) * kRows - count) * stride * sizeof(float));
    }

    template <class Entry>
    void convert(const Rows rows, int64_t depth, const char* ahead, float* target) const {
      const Entry* source = reinterpret_cast<const Entry*>(rows.entries);
      const int64_t padded_depth = stride;
      for (int64_t row = 0; row < rows.count; ++row, source += depth, target += padded_depth) {
        const float scale = rows.scales ? rows.scales[row] : 1;
        int64_t d = 0;
        for (; d + V::kLanes <= depth; d += V::kLanes) {
          prefetch<kSecondLevel>(ahead, (row * depth + d) * sizeof(Entry));
          store(target + d, load_entries<V>(source + d) * scale);
        }
        for (; d < padded_depth; d += V::kLanes) {
          Entry rest[V::kLanes] = {};
          for (int64_t i = d; i < depth; ++i) rest[i - d] = source[i];
          store(target + d, load_entries<V>(rest) * scale);
        }
      }
    }

    bool is_finite(int64_t count) const {
      Floats zeros = {};
      for (int64_t i = 0; i < count * stride; i += V::kLanes) zeros += load<Floats>(entries + i) * 0;
      return sum_lanes<V>(zeros) == 0;
    }
  };

  // result[r] = the sum over i of left[r * row_stride + i * step_stride] * right[i], for kRows rows, passed
  // through `finish(sum, old result, vector)`.
  template <int kVectors, class Finish>
  static ABELE_INLINE void multiply(const float* left, int64_t row_stride, int64_t step_stride,
                                    const Floats (*right)[kVectors], int64_t steps,
                                    Floats (*result)[kVectors], const Finish& finish) {
    Floats sums[kRows][kVectors] = {};
#pragma GCC unroll 2
    for (int64_t i = 0; i < steps; ++i, left += step_stride) {
      ABELE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        ABELE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = V::multiply_add(V::broadcast(left[r * row_stride]), right[i][v], sums[r][v]);
        }
      }
    }
    ABELE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      ABELE_UNROLL
      for (int v = 0; v < kVectors; ++v) result[r][v] = finish(sums[r][v], result[r][v], v);
    }
  }

  // A weight of zero does not hide a value that is infinite or NaN, so this leaves hidden values out.
  template <int kVectors>
  static __attribute__((cold)) void weigh_visible(const Block& values, const Floats (*weights)[kVectors],
                                                  Range positions, int64_t depth, const Softmax* softmax,
                                                  Floats (*output)[kVectors]) {
    for (int v = 0; v < kVectors; ++v) {
      for (int64_t d = 0; d < depth; ++d) {
        output[d][v] *= softmax[v].decay;
        for (int64_t i = 0; i < positions.end - positions.begin; ++i) {
          const Floats term = weights[i][v] * values.entries[i * values.stride + d];
          output[d][v] += softmax[v].hides(positions.begin + i) ? Floats{} : term;
        }
      }
    }
  }

  template <int kVectors>
  static __attribute__((noinline)) void attend(const Problem& problem, int64_t head, Range queries) {
    const Scoring& scoring = problem.scoring;
    const int64_t depth = problem.cache.depth, group = problem.group;

    Floats transposed[kMaxDepth][kVectors], output[kMaxDepth][kVectors], weights[kBlockPositions][kVectors];
    Softmax softmax[kVectors];
    __builtin_memset(output, 0, divide_up(depth, kRows) * kRows * sizeof output[0]);
    const float factor = scoring.scale * kLog2E;
    for (int i = 0; i < kVectors * V::kLanes; ++i) {
      // Lanes past the last query repeat it.
      const int64_t query = smaller(queries.begin + i, queries.end - 1);
      const float* source = problem.queries + offset_of(problem, head, query);
      for (int64_t d = 0; d < depth; ++d)
        store(reinterpret_cast<float*>(transposed[d]) + i, source[d] * factor);
      softmax[i / V::kLanes].begin(i % V::kLanes, problem, head, query);
    }

    Block block;
    const Range first = visible_to(problem, queries.begin / group);
    const Range last = visible_to(problem, (queries.end - 1) / group);
    for (Range positions = {0, first.begin}; positions.end < last.end;) {
      positions = {positions.end, smaller((positions.end / kBlockPositions + 1) * kBlockPositions, last.end)};
      const int64_t count = positions.end - positions.begin;
      const bool hides_some = positions.begin < last.begin || positions.end > first.end;
      block.read(problem, kKeys, head, positions, last.end);
      for (int64_t row = 0; row < count; row += kRows) {
        multiply(block.entries + row * block.stride, block.stride, 1, transposed, depth, weights + row,
                 [](Floats score, const Floats&, int) { return score; });
      }
      for (int v = 0; v < kVectors; ++v) {
        if (hides_some || scoring.soft_cap || scoring.slopes)
          softmax[v].adjust(weights[0] + v, kVectors, positions.begin, count, scoring.soft_cap * kLog2E);
        softmax[v].add(weights[0] + v, kVectors, count);
      }
      block.read(problem, kValues, head, positions, last.end);
      if (hides_some && !block.is_finite(count)) {
        weigh_visible(block, weights, positions, depth, softmax, output);
        continue;
      }
      for (int64_t d = 0; d < depth; d += kRows) {
        multiply(block.entries + d, 1, block.stride, weights, count, output + d,
                 [&](Floats sum, const Floats& old, int v) {
                   return V::multiply_add(old, softmax[v].decay, sum);
                 });
      }
    }

    for (int64_t d = 0; d < depth; ++d) {
      for (int v = 0; v < kVectors; ++v) output[d][v] /= softmax[v].total;
    }
    for (int64_t i = 0; i < queries.end - queries.begin; ++i) {
      float* target = problem.output + offset_of(problem, head, queries.begin + i);
      for (int64_t d = 0; d < depth; ++d) target[d] = load<float>(reinterpret_cast<float*>(output[d]) + i);
    }
  }
};

}  // namespace
}  // namespace abele::attention
