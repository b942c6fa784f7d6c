// Attention for a tile of queries, with both products in 16-bit integers, of which x86 multiplies twice as
// many at once as floats. Each lane has a query of its own. Every query, key and value has its own step, so
// a result is about as exact as with float16 entries, and does not depend on the rest of the tile.
#pragma once

#include "attention/cache.h"
#include "attention/running_softmax.h"

namespace abele::attention {
namespace {

template <class V>
class TiledWords {
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;
  using Bits = typename V::Bits;

  static constexpr int kRows = V::kRegisters / 4, kVectors = 2, kBandQueries = kVectors * V::kLanes;
  static constexpr int kBlockPositions = 64;
  // A sum fits 32 bits because one side's words have a largest magnitude, and the other's a total.
  static constexpr float kLargestKey = 4095, kQueryTotal = 500'000, kLargestWord = 32767,
                         kWeightTotal = 32700;
  static constexpr float kTiny = 0x1p-100f;

  using Pairs = Bits[kVectors];
  using Lines = Floats[kVectors];

  // The queries whose sums fill the registers.
  struct Band {
    Pairs queries[kMaxDepth / 2];
    Lines output[kMaxDepth], step;
    RunningSoftmax<V> softmax[kVectors];
    Range first, last;  // What its first and last queries see.
  };

  // Some positions. A key's pairs are entries kLanes apart, and a value's are one entry of two positions.
  struct Block {
    alignas(Floats) uint32_t pairs[2][kBlockPositions * kMaxDepth / 2];
    float steps[2][kBlockPositions];
  };

 public:
  static void run(const Problem& problem, int64_t head, Range queries) {
    const int64_t count = divide_up(queries.end - queries.begin, kBandQueries);
    Band bands[kMostWordQueries / kBandQueries];
    const auto own = [&](int64_t band) {
      return Range{queries.begin + band * kBandQueries,
                   smaller(queries.begin + (band + 1) * kBandQueries, queries.end)};
    };
    for (int64_t band = 0; band < count; ++band) begin(problem, head, own(band), bands[band]);

    Block block;
    const int64_t first = visible_to(problem, queries.begin / problem.group).begin;
    const int64_t end = visible_to(problem, (queries.end - 1) / problem.group).end;
    // Blocks lie at fixed positions, so that a query's weights are rounded alike in any tile.
    for (int64_t start = first / kBlockPositions * kBlockPositions; start < end; start += kBlockPositions) {
      const Range positions = {start, smaller(start + kBlockPositions, end)};
      read<kKeys>(problem, head, positions, first, end, block);
      read<kValues>(problem, head, positions, first, end, block);
      for (Band* band = bands; band < bands + count; ++band) {
        if (start < band->last.end && positions.end > band->first.begin)
          add(problem, block, {start, smaller(positions.end, band->last.end)}, *band);
      }
    }

    for (int64_t band = 0; band < count; ++band) finish(problem, head, own(band), bands[band]);
  }

 private:
  static ABELE_INLINE Floats magnitude(Floats x) { return Floats(Bits(x) & 0x7FFFFFFF); }

  static ABELE_INLINE Bits pair(Floats low, Floats high) {
    return (Bits(V::round(low)) & 0xFFFF) | Bits(V::round(high)) << 16;
  }

  static void begin(const Problem& problem, int64_t head, Range queries, Band& band) {
    const int64_t depth = problem.cache.depth;
    Lines* const columns = band.output;
    for (int v = 0; v < kVectors; ++v) {
      Floats rows[kMaxDepth];
      for (int lane = 0; lane < V::kLanes; ++lane) {
        // Lanes past the last query repeat it.
        const int64_t query = smaller(queries.begin + v * V::kLanes + lane, queries.end - 1);
        const float* source = problem.queries + offset_of(problem, head, query);
        for (int64_t d = 0; d < depth; d += V::kLanes)
          rows[(lane * depth + d) / V::kLanes] = load<Floats>(source + d);
        band.softmax[v].begin(lane, problem, head, query);
      }
      for (int64_t d = 0; d < depth; d += 4) {
        Bits four[4];
        V::load_columns(reinterpret_cast<const char*>(rows) + d * sizeof(float), depth * sizeof(float), four);
        ABELE_UNROLL
        for (int i = 0; i < 4; ++i) columns[d + i][v] = Floats(four[i]);
      }
      Floats largest = V::broadcast(kTiny), total = {};
      for (int64_t d = 0; d < depth; ++d) {
        largest = larger(magnitude(columns[d][v]), largest);
        total += magnitude(columns[d][v]);
      }
      const Floats step = larger(largest / kLargestWord, total / kQueryTotal), factor = 1 / step;
      band.step[v] = step * (problem.scoring.scale * kLog2E);
      for (int64_t i = 0; i < depth / 2; ++i) {
        const int64_t d = i + i / V::kLanes * V::kLanes;
        band.queries[i][v] = pair(columns[d][v] * factor, columns[d + V::kLanes][v] * factor);
      }
    }
    __builtin_memset(band.output, 0, depth * sizeof(Lines));
    band.first = visible_to(problem, queries.begin / problem.group);
    band.last = visible_to(problem, (queries.end - 1) / problem.group);
  }

  static void finish(const Problem& problem, int64_t head, Range queries, const Band& band) {
    for (int64_t first = 0; queries.begin + first < queries.end; first += 4) {
      const int64_t count = smaller(4, queries.end - queries.begin - first);
      float* targets[4];
      for (int i = 0; i < count; ++i)
        targets[i] = problem.output + offset_of(problem, head, queries.begin + first + i);
      for (int64_t d = 0; d < problem.cache.depth; d += V::kLanes) {
        Bits four[4];
        V::load_columns(reinterpret_cast<const char*>(band.output[d]) + first * sizeof(float), sizeof(Lines),
                        four);
        for (int i = 0; i < count; ++i)
          store(targets[i] + d,
                Floats(four[i]) / band.softmax[first / V::kLanes].total[first % V::kLanes + i]);
      }
    }
  }

  // Positions before `first` are zeros. Those up to `end` that follow are fetched meanwhile.
  template <Part kPart>
  static void read(const Problem& problem, int64_t head, Range positions, int64_t first, int64_t end,
                   Block& block) {
    const int64_t depth = problem.cache.depth, begin = larger(first, positions.begin);
    if (positions.end - begin < kBlockPositions) {
      __builtin_memset(block.pairs[kPart], 0, kBlockPositions * depth * sizeof(int16_t));
      __builtin_memset(block.steps[kPart], 0, sizeof block.steps[kPart]);
    }
    const char* ahead =
        rows_at(problem.cache, problem.pages, kPart, head, smaller(positions.end, end - 1)).entries;
    with_entry(problem.cache.types[kPart], [&](auto entry) {
      using Entry = decltype(entry);
      for_each_page(problem, kPart, head, {begin, positions.end}, [&](const Rows& rows, int64_t before) {
        for (int64_t row = 0; row < rows.count; ++row) {
          const int64_t index = begin - positions.begin + before + row, bytes = depth * sizeof(Entry);
          for (int64_t byte = 0; byte < bytes; byte += kCacheLine)
            prefetch<kSecondLevel>(ahead, index * bytes + byte);
          const float step = round_row<kPart>(reinterpret_cast<const Entry*>(rows.entries) + row * depth,
                                              depth, index, block.pairs[kPart]);
          block.steps[kPart][index] = rows.scales ? step * rows.scales[row] : step;
        }
      });
    });
  }

  // Gives the row's step, which is not finite if an entry is not.
  template <Part kPart, class Entry>
  static ABELE_INLINE float round_row(const Entry* source, int64_t depth, int64_t index, uint32_t* pairs) {
    float step = 1;
    if constexpr (sizeof(Entry) > 1) {
      // Magnitudes are in the order of their bits, with NaN last.
      Ints bits = Ints(V::broadcast(kTiny));
      for (int64_t d = 0; d < depth; d += V::kLanes)
        bits = larger(bits, Ints(magnitude(load_entries<V>(source + d))));
      const int32_t largest = largest_lane<V>(bits);
      step = load<float>(&largest) * (1 / (kPart == kKeys ? kLargestKey : kLargestWord));
    }
    const float factor = 1 / step;
    const auto scaled = [&](int64_t d) { return load_entries<V>(source + d) * factor; };
    if constexpr (kPart == kKeys) {
      for (int64_t d = 0; d < depth; d += 2 * V::kLanes)
        store(pairs + (index * depth + d) / 2, pair(scaled(d), scaled(d + V::kLanes)));
    } else {
      uint32_t* target = pairs + index / 2 * depth;
      for (int64_t d = 0; d < depth; d += V::kLanes) {
        const Bits words = Bits(V::round(scaled(d)));
        store(target + d, index % 2 ? load<Bits>(target + d) | words << 16 : words & 0xFFFF);
      }
    }
    return step;
  }

  // Calls `finish(r, v, sum)` with the sum over i of left[r * row_stride + i * step_stride] * right[i][v].
  // The steps are a multiple of kRows / 2.
  template <class Finish>
  static ABELE_INLINE void multiply(const uint32_t* left, int64_t row_stride, int64_t step_stride,
                                    const Pairs* right, int64_t steps, const Finish& finish) {
    Ints sums[kRows][kVectors] = {};
    const Pairs* const end = right + steps;
    do {
      ABELE_UNROLL
      for (int step = 0; step < kRows / 2; ++step, left += step_stride, ++right) {
        ABELE_UNROLL
        for (int i = 0; i < kRows * kVectors; ++i) {
          Ints& sum = sums[i / kVectors][i % kVectors];
          sum = V::add_word_products(sum, Bits{} + left[i / kVectors * row_stride], (*right)[i % kVectors]);
        }
      }
    } while (right != end);
    ABELE_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      finish(i / kVectors, i % kVectors, to_floats<V>(sums[i / kVectors][i % kVectors]));
  }

  static __attribute__((noinline)) void add(const Problem& problem, const Block& block, Range positions,
                                            Band& band) {
    const Scoring& scoring = problem.scoring;
    const int64_t depth = problem.cache.depth,
                  count = divide_up(positions.end - positions.begin, kRows) * kRows;
    Lines scores[kBlockPositions];
    for (int64_t row = 0; row < count; row += kRows) {
      multiply(block.pairs[kKeys] + row * depth / 2, depth / 2, 1, band.queries, depth / 2,
               [&](int r, int v, Floats sum) {
                 scores[row + r][v] = sum * band.step[v] * block.steps[kKeys][row + r];
               });
    }

    const bool hides_some = positions.begin < band.last.begin || positions.begin + count > band.first.end;
    Pairs weights[kBlockPositions / 2];
    Lines steps;
    for (int v = 0; v < kVectors; ++v) {
      if (hides_some || scoring.soft_cap || scoring.slopes)
        band.softmax[v].adjust(scores[0] + v, kVectors, positions.begin, count, scoring.soft_cap * kLog2E);
      band.softmax[v].add(scores[0] + v, kVectors, count);
      Floats totals[2] = {V::broadcast(kTiny)};
      for (int64_t row = 0; row < count; row += 2) {
        ABELE_UNROLL
        for (int i = 0; i < 2; ++i) {
          // A weight of zero would not hide a value that is infinite or NaN.
          Floats& weight = scores[row + i][v];
          weight = weight == 0 ? Floats{} : weight * block.steps[kValues][row + i];
          totals[i] += magnitude(weight);
        }
      }
      steps[v] = (totals[0] + totals[1]) * (1 / kWeightTotal);
      const Floats factor = 1 / steps[v];
      for (int64_t row = 0; row < count; row += 2)
        weights[row / 2][v] = pair(scores[row][v] * factor, scores[row + 1][v] * factor);
    }

    for (int64_t d = 0; d < depth; d += kRows) {
      multiply(block.pairs[kValues] + d, 1, depth, weights, count / 2, [&](int r, int v, Floats sum) {
        Floats& output = band.output[d + r][v];
        output = V::multiply_add(sum, steps[v], output * band.softmax[v].decay);
      });
    }
  }
};

}  // namespace
}  // namespace abele::attention
