// Attention for a tile of queries, a block of positions at a time. Each lane has a query of its own, so
// the softmax never crosses lanes, and both products broadcast the cache's entries.
#pragma once

#include "attention/cache.h"
#include "attention/softmax.h"

namespace abele::attention {
namespace {

template <class V>
class Tiled {
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;

  static constexpr int kRows = V::kRegisters / 4;
  static constexpr int kBlockPositions = 48;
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

    void read(const Problem& problem, const char* cache, int64_t head, int64_t position, int64_t count) {
      if (problem.half_precision) {
        convert(cache_row<uint16_t>(problem, cache, head, position), count, problem.depth);
      } else {
        convert(cache_row<float>(problem, cache, head, position), count, problem.depth);
      }
    }

    template <class Entry>
    void convert(const Entry* source, int64_t count, int64_t depth) {
      constexpr int kAlignment = kRows > V::kLanes ? kRows : V::kLanes;
      const int64_t padded_depth = stride = divide_up(depth, kAlignment) * kAlignment;
      for (int64_t row = 0; row < count; ++row, source += depth) {
        int64_t d = 0;
        for (; d + V::kLanes <= depth; d += V::kLanes) {
          prefetch(source + d, kBlockPositions * depth * sizeof(Entry));
          store(entries + row * padded_depth + d, load_entries<V>(source + d));
        }
        for (; d < padded_depth; d += V::kLanes) {
          Entry rest[V::kLanes] = {};
          for (int64_t i = d; i < depth; ++i) rest[i - d] = source[i];
          store(entries + row * padded_depth + d, load_entries<V>(rest));
        }
      }
      __builtin_memset(entries + count * stride, 0,
                       (divide_up(count, kRows) * kRows - count) * stride * sizeof(float));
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

  // The softmax so far of one vector of queries.
  struct Softmax {
    Ints last_position;
    Floats peak, total;
    Floats decay;  // What the last block did to the weights of those before it.

    // Turns the scores of `count` positions, `stride` vectors apart, into weights.
    ABELE_INLINE void add(Floats* scores, int stride, int32_t position, int32_t count) {
      Floats new_peak = peak, sum = {};
      for (int32_t i = 0; i < count; ++i) {
        Floats& score = scores[i * stride];
        score = last_position < position + i ? V::broadcast(kHidden) : score;
        new_peak = larger(score, new_peak);
      }
      for (int32_t i = 0; i < count; ++i)
        sum += scores[i * stride] = power_of_two<V>(scores[i * stride] - new_peak);
      decay = power_of_two<V>(peak - new_peak);
      total = V::multiply_add(total, decay, sum);
      peak = new_peak;
    }
  };

  template <int kVectors>
  static __attribute__((noinline)) void attend(const Problem& problem, int64_t head, Range queries) {
    const int64_t depth = problem.depth;
    const auto offset_of = [&](int64_t query) {
      return ((query / problem.group * problem.cache_heads + head) * problem.group + query % problem.group) *
             depth;
    };

    Floats transposed[kMaxDepth][kVectors], output[kMaxDepth][kVectors], weights[kBlockPositions][kVectors];
    Softmax softmax[kVectors] = {};
    __builtin_memset(output, 0, divide_up(depth, kRows) * kRows * sizeof output[0]);
    const float factor = score_factor(depth);
    for (int i = 0; i < kVectors * V::kLanes; ++i) {
      // Lanes past the last query repeat it.
      const int64_t query = smaller(queries.begin + i, queries.end - 1);
      const float* source = problem.queries + offset_of(query);
      for (int64_t d = 0; d < depth; ++d)
        store(reinterpret_cast<float*>(transposed[d]) + i, source[d] * factor);
      softmax[i / V::kLanes].last_position[i % V::kLanes] = problem.start + query / problem.group;
      softmax[i / V::kLanes].peak[i % V::kLanes] = kLowestPeak;
    }

    Block block;
    const int64_t end = problem.start + (queries.end - 1) / problem.group + 1;
    for (int64_t position = 0; position < end; position += kBlockPositions) {
      const int64_t count = smaller(kBlockPositions, end - position);
      block.read(problem, problem.keys, head, position, count);
      for (int64_t row = 0; row < count; row += kRows) {
        multiply(block.entries + row * block.stride, block.stride, 1, transposed, depth, weights + row,
                 [](Floats score, const Floats&, int) { return score; });
      }
      for (int v = 0; v < kVectors; ++v) softmax[v].add(weights[0] + v, kVectors, position, count);
      block.read(problem, problem.values, head, position, count);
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
      float* target = problem.output + offset_of(queries.begin + i);
      for (int64_t d = 0; d < depth; ++d) target[d] = load<float>(reinterpret_cast<float*>(output[d]) + i);
    }
  }
};

}  // namespace
}  // namespace abele::attention
