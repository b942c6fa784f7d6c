// Rounded rows times untransposed 4-bit weights. Here the scale changes along the sum, so it moves to the
// side of x, and what is rounded is their product: once for each group and each band of 64 stored rows.
//
//   sum(x * (code * scale + bias)) = sum((x * scale) * (code - 8)) + sum(x * (8 * scale + bias))
#pragma once

#include "matmul/rounded/tile.h"
#include "matmul/weights.h"
#include "simd/prefetcher.h"

namespace abele::matmul::rounded {
namespace {

template <class V>
class Untransposed {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  using T = Tile<V>;
  using BandPiece = Piece<V, kMaxPieceDepth>;

  static constexpr int kBandRows = kMaxPieceDepth;
  static constexpr int kSpanVectors = kSpan / V::kLanes;
  static constexpr int kSpanPanels = kSpan / T::kWidth;
  static constexpr int kLineSpans = 2 * kCacheLine / kSpan;

  // Totals are kept for this many spans of one row: enough for a vector of groups of the usual size.
  static constexpr int kCapacity = kMaxUntransposedRows * V::kLanes * 64 / kSpan;

  // A span's columns, in the order that unpacking leaves them.
  using SpanTotals = Floats[kSpanVectors];
  using SpanPanels = typename T::PanelRow[kSpanPanels][kBandRows / 4];

 public:
  static void run(const Product& product, Range columns) {
    const Range groups = groups_of(product.weights, columns);
    const int64_t most = kCapacity / (product.rows * (product.weights.group_size / kSpan));
    const int64_t strip = most < V::kLanes ? most : most / V::kLanes * V::kLanes;
    for (int64_t group = groups.begin; group < groups.end; group += strip) {
      multiply_strip(product, {group, smaller(group + strip, groups.end)});
    }
  }

 private:
  static void multiply_strip(const Product& product, Range groups) {
    const Weights weights = product.weights;
    const int64_t x_rows = product.rows, group_spans = weights.group_size / kSpan;
    const int64_t spans = (groups.end - groups.begin) * group_spans;
    const int64_t stride = row_bytes(weights), first_byte = groups.begin * weights.group_size / 2;
    SpanTotals totals[kCapacity];
    __builtin_memset(totals, 0, spans * x_rows * sizeof totals[0]);

    for (int64_t k = 0; k < product.depth; k += kBandRows) {
      Prefetcher next_band(weights.codes, (k + kBandRows) * stride + first_byte, spans * kSpan / 2, kBandRows,
                           stride);
      for (int64_t group = groups.begin; group < groups.end; group += V::kLanes) {
        BandPiece pieces[kMaxUntransposedRows];
        round(product, k, group, pieces);
        const int64_t first = (group - groups.begin) * group_spans;
        const int64_t end = smaller(spans, first + V::kLanes * group_spans);
        int64_t lane = 0, left_in_group = group_spans;
        // A cache line at a time, because rows that lie a power of two apart evict one another.
        for (int64_t span = first; span < end; span += kLineSpans) {
          SpanPanels panels[kLineSpans];
          const int64_t count = smaller(kLineSpans, end - span);
          unpack(weights.codes + k * stride + first_byte + span * kSpan / 2, stride, product.depth - k, count,
                 panels, next_band);
          for (int64_t i = 0; i < count; ++i) {
            multiply_span(pieces, x_rows, lane, panels[i], totals + (span + i) * x_rows);
            if (--left_in_group == 0) ++lane, left_in_group = group_spans;
          }
        }
      }
    }
    write(totals, spans, x_rows, product.y + 2 * first_byte, product.width);
  }

  // A piece for each row of x, whose lanes are the groups from `group` on. Its `extra` is the second sum.
  static __attribute__((noinline)) void round(const Product& product, int64_t k, int64_t group,
                                              BandPiece* piece) {
    const Weights weights = product.weights;
    const int64_t depth = smaller(kBandRows, product.depth - k);
    Floats scale[kBandRows], centre[kBandRows], values[kBandRows];
    for (int64_t r = 0, index = k * weights.groups + group; r < depth; ++r, index += weights.groups) {
      scale[r] = load_parameters<V>(weights, weights.scale, index);
      centre[r] =
          V::multiply_add(V::broadcast(kCentre), scale[r], load_parameters<V>(weights, weights.bias, index));
      const int64_t next = (index + kBandRows * weights.groups) * parameter_bytes(weights);
      prefetch(weights.scale, next);
      prefetch(weights.bias, next);
    }
    for (int64_t r = depth; r < kBandRows; ++r) scale[r] = centre[r] = Floats{};

    for (int64_t row = 0; row < product.rows; ++row, ++piece) {
      const float* x = product.x + row * product.depth + k;
      float padded[kBandRows];
      if (depth < kBandRows) {
        for (int64_t r = 0; r < kBandRows; ++r) padded[r] = r < depth ? x[r] : 0;
        x = padded;
      }
      Floats sums[4] = {};
      for (int r = 0; r < kBandRows; r += 4) {
        ABELE_UNROLL
        for (int i = 0; i < 4; ++i) {
          values[r + i] = V::broadcast(x[r + i]) * scale[r + i];
          sums[i] = V::multiply_add(V::broadcast(x[r + i]), centre[r + i], sums[i]);
        }
      }
      const Rounder<V> rounder(values, kBandRows);
      piece->fill(rounder.step(), [&](int i) { return rounder.word(i); });
      store(piece->extra, (sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
  }

  static ABELE_INLINE void unpack(const char* codes, int64_t stride, int64_t rows, int64_t spans,
                                  SpanPanels* panels, Prefetcher& next_band) {
    for (int step = 0; step < kBandRows / 4; ++step) {
      next_band.fetch(spans);
      // Rows past the last meet zeros in x, so they may as well repeat it.
      const char* four[4];
      ABELE_UNROLL
      for (int r = 0; r < 4; ++r) four[r] = codes + smaller(4 * step + r, rows - 1) * stride;
      ABELE_UNROLL
      for (int span = 0; span < kLineSpans; ++span) {
        if (span == spans) break;
        const int byte = span * kSpan / 2;
        const char* const sources[] = {four[0] + byte, four[1] + byte, four[2] + byte, four[3] + byte};
        Bits vectors[kSpanVectors / 2];
        V::interleave(sources, vectors);
        ABELE_UNROLL
        for (int v = 0; v < kSpanVectors; ++v) {
          panels[span][v / T::kVectors][step][v % T::kVectors] = nibbles(vectors[v / 2], v % 2);
        }
      }
    }
  }

  static ABELE_INLINE void multiply_span(const BandPiece* pieces, int64_t x_rows, int64_t lane,
                                         const SpanPanels& panels, SpanTotals* totals) {
    for (int64_t row = 0; row < x_rows; row += T::kRows) {
      with_constant<T::kRows>(smaller(T::kRows, x_rows - row), [&](auto used) {
        multiply_tiles<used.value>(pieces + row, lane, panels, totals + row);
      });
    }
  }

  template <int kRows>
  static __attribute__((noinline)) void multiply_tiles(const BandPiece* pieces, int64_t lane,
                                                       const SpanPanels& panels, SpanTotals* totals) {
#pragma GCC unroll 1
    for (int panel = 0; panel < kSpanPanels; ++panel) {
      T::template multiply<kRows, 1, 0>(
          pieces, lane, panels[panel], [&](int m, int v, Floats sums) __attribute__((always_inline)) {
            totals[m][panel * T::kVectors + v] += V::multiply_add(sums, V::broadcast(pieces[m].step[lane]),
                                                                  V::broadcast(pieces[m].extra[lane]));
          });
    }
  }

  static void write(const SpanTotals* totals, int64_t spans, int64_t x_rows, float* y, int64_t y_stride) {
    // Interleaving the numbers of a span's bytes shows where each of them goes.
    const char numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const char* const sources[] = {numbers, numbers, numbers, numbers};
    Bits bytes[kSpanVectors / 2];
    V::interleave(sources, bytes);
    int columns[kSpan];
    for (int i = 0; i < kSpan; ++i) {
      const int v = i / V::kLanes, nibble = 2 * (bytes[v / 2][i % V::kLanes] & 15) + v % 2;
      columns[i] = nibble ^ 3;
    }
    for (int64_t m = 0; m < x_rows; ++m) {
      for (int64_t span = 0; span < spans; ++span) {
        const SpanTotals& sums = totals[span * x_rows + m];
        ABELE_UNROLL
        for (int i = 0; i < kSpan; ++i)
          y[m * y_stride + span * kSpan + columns[i]] = sums[i / V::kLanes][i % V::kLanes];
      }
    }
  }
};

}  // namespace
}  // namespace abele::matmul::rounded
