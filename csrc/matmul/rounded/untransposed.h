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
  using BandPiece = Piece<V, kBandRows>;

  static constexpr int kSpanVectors = kSpan / V::kLanes;
  static constexpr int kSpanPanels = kSpan / T::kWidth;
  static constexpr int kLineSpans = 2 * kCacheLine / kSpan;
  static constexpr int kDirectSpans = smaller(kLineSpans, V::kRegisters / 2 / kSpanVectors);
  static constexpr int kFetchesPerSpan = 2;

  // How many spans of totals are kept: a vector of groups of 64 for the most rows.
  static constexpr int kCapacity = kMaxUntransposedRows * V::kLanes * 64 / kSpan;

  // A span's columns, in the order that unpacking leaves them.
  using SpanTotals = Floats[kSpanVectors];
  using SpanPanels = typename T::PanelRow[kSpanPanels][kBandRows / 4];

  // The codes of one band and up to kLanes groups.
  struct Section {
    const char* codes;
    int64_t stride;
    int64_t rows;  // To the end of the matrix.
    int64_t spans;
    uint32_t group_spans;

    ABELE_INLINE int64_t lane_of(uint32_t span) const { return span / group_spans; }
  };

 public:
  static void run(const Product& product, Range depth, Range columns) {
    const Range groups = groups_of(product.weights, columns);
    const int64_t most = kCapacity / (product.rows * (product.weights.group_size / kSpan));
    const int64_t strip = most < V::kLanes ? most : most / V::kLanes * V::kLanes;
    for (int64_t group = groups.begin; group < groups.end; group += strip) {
      multiply_strip(product, depth, {group, smaller(group + strip, groups.end)});
    }
  }

 private:
  static void multiply_strip(const Product& product, Range depth, Range groups) {
    const Weights weights = product.weights;
    const int64_t group_spans = weights.group_size / kSpan, spans = (groups.end - groups.begin) * group_spans;
    const int64_t stride = row_bytes(weights), first_byte = groups.begin * weights.group_size / 2;
    SpanTotals totals[kCapacity];
    __builtin_memset(totals, 0, spans * product.rows * sizeof totals[0]);

    for (int64_t k = depth.begin; k < depth.end; k += kBandRows) {
      Prefetcher next_band(weights.codes, (k + kBandRows) * stride + first_byte, spans * kSpan / 2, kBandRows,
                           stride);
      next_band.spread_over(spans * (kFetchesPerSpan + product.rows / T::kRows));
      for (int64_t group = groups.begin; group < groups.end; group += V::kLanes) {
        BandPiece pieces[kMaxUntransposedRows];
        round(product, k, group, pieces);
        const int64_t first = (group - groups.begin) * group_spans;
        const Section section = {weights.codes + k * stride + first_byte + first * kSpan / 2, stride,
                                 product.depth - k, smaller(spans - first, V::kLanes * group_spans),
                                 static_cast<uint32_t>(group_spans)};
        multiply_section(section, pieces, product.rows, totals + first * product.rows, next_band);
      }
    }
    write(totals, spans, product.rows, product.y + 2 * first_byte, product.width);
  }

  static ABELE_INLINE void multiply_section(const Section& section, const BandPiece* pieces, int64_t x_rows,
                                            SpanTotals* totals, Prefetcher& next_band) {
    int64_t span = 0;
    if (x_rows == 1 && section.rows >= kBandRows) {
      for (; span + kDirectSpans <= section.spans; span += kDirectSpans) {
        multiply_directly(section, span, *pieces, totals + span, next_band);
      }
    }
    // A cache line at a time, because rows that lie a power of two apart evict one another.
    for (; span < section.spans; span += kLineSpans) {
      SpanPanels panels[kLineSpans];
      const int64_t count = smaller(kLineSpans, section.spans - span);
      unpack(section, span, count, panels, next_band);
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t row = 0; row < x_rows; row += T::kRows) {
          next_band.fetch();
          with_constant<T::kRows>(smaller(T::kRows, x_rows - row), [&](auto used) {
            multiply_tiles<used.value>(pieces + row, section.lane_of(span + i), panels[i],
                                       totals + (span + i) * x_rows + row);
          });
        }
      }
    }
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
      for (size_t byte = 0; byte < kBandRows * sizeof *x; byte += kCacheLine) {
        prefetch(x, 2 * product.depth * sizeof *x + byte);
      }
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

  // Four rows of one span, as its vectors of bytes.
  static ABELE_INLINE void unpack_span(const char* const* rows, int span, Bits* vectors) {
    const int byte = span * kSpan / 2;
    const char* const sources[] = {rows[0] + byte, rows[1] + byte, rows[2] + byte, rows[3] + byte};
    Bits interleaved[kSpanVectors / 2];
    V::interleave(sources, interleaved);
    ABELE_UNROLL
    for (int v = 0; v < kSpanVectors; ++v) vectors[v] = nibbles(interleaved[v / 2], v % 2);
  }

  static ABELE_INLINE void unpack(const Section section, int64_t first, int64_t spans, SpanPanels* panels,
                                  Prefetcher& next_band) {
    const char* codes = section.codes + first * kSpan / 2;
    for (int step = 0, row = 0; step < kBandRows / 4; ++step) {
      if (step % (kBandRows / 4 / kLineSpans / kFetchesPerSpan) == 0) next_band.fetch();
      // Rows past the last meet zeros in x, so they may as well repeat it.
      const char* rows[4];
      ABELE_UNROLL
      for (int r = 0; r < 4; ++r) {
        rows[r] = codes;
        if (++row < section.rows) codes += section.stride;
      }
      ABELE_UNROLL
      for (int span = 0; span < kLineSpans; ++span) {
        if (span == spans) break;
        Bits vectors[kSpanVectors];
        unpack_span(rows, span, vectors);
        ABELE_UNROLL
        for (int v = 0; v < kSpanVectors; ++v)
          panels[span][v / T::kVectors][step][v % T::kVectors] = vectors[v];
      }
    }
  }

  // With one row of x, each code is used once, so it is not worth storing.
  static __attribute__((noinline)) void multiply_directly(const Section& section, int64_t first,
                                                          const BandPiece& piece, SpanTotals* totals,
                                                          Prefetcher& next_band) {
    int64_t lanes[kDirectSpans];
    typename V::Sums sums[kDirectSpans][kSpanVectors];
    ABELE_UNROLL
    for (int span = 0; span < kDirectSpans; ++span) {
      lanes[span] = section.lane_of(first + span);
      ABELE_UNROLL
      for (auto& sum : sums[span]) sum = typename V::Sums(Bits{} + piece.start[lanes[span]]);
    }
    const int64_t stride = section.stride;
    const char* codes = section.codes + first * kSpan / 2;
    ABELE_UNROLL
    for (int step = 0; step < kBandRows / 4; ++step) {
      if (step % (kBandRows / 4 / kDirectSpans / kFetchesPerSpan) == 0) next_band.fetch();
      const char* const rows[] = {codes + 4 * step * stride, codes + (4 * step + 1) * stride,
                                  codes + (4 * step + 2) * stride, codes + (4 * step + 3) * stride};
      ABELE_UNROLL
      for (int span = 0; span < kDirectSpans; ++span) {
        Bits vectors[kSpanVectors];
        unpack_span(rows, span, vectors);
        const Bits x = Bits{} + piece.words[step][lanes[span]];
        ABELE_UNROLL
        for (int v = 0; v < kSpanVectors; ++v) sums[span][v] = V::add_products(sums[span][v], vectors[v], x);
      }
    }
    ABELE_UNROLL
    for (int span = 0; span < kDirectSpans; ++span) {
      ABELE_UNROLL
      for (int v = 0; v < kSpanVectors; ++v)
        totals[span][v] += scaled(to_floats<V>(V::widen(sums[span][v])), piece, lanes[span]);
    }
  }

  static ABELE_INLINE Floats scaled(Floats sums, const BandPiece& piece, int64_t lane) {
    return V::multiply_add(sums, V::broadcast(piece.step[lane]), V::broadcast(piece.extra[lane]));
  }

  template <int kRows>
  static __attribute__((noinline)) void multiply_tiles(const BandPiece* pieces, int64_t lane,
                                                       const SpanPanels& panels, SpanTotals* totals) {
#pragma GCC unroll 1
    for (int panel = 0; panel < kSpanPanels; ++panel) {
      T::template multiply<kRows, 1, 0>(
          pieces, lane, panels[panel], [&](int m, int v, Floats sums) __attribute__((always_inline)) {
            totals[m][panel * T::kVectors + v] += scaled(sums, pieces[m], lane);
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
