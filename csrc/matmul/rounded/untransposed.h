// Several rounded rows times untransposed 4-bit weights, each of which is unpacked once for all of them.
#pragma once

#include "matmul/rounded/band.h"
#include "simd/prefetcher.h"

namespace abele::matmul::rounded {
namespace {

template <class V>
class Untransposed {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  using T = Tile<V>;
  using B = Band<V>;
  using BandPiece = typename B::BandPiece;
  using SpanTotals = typename B::SpanTotals;

  static constexpr int kSpanVectors = B::kSpanVectors;
  static constexpr int kSpanPanels = kSpan / T::kWidth;
  static constexpr int kLineSpans = 2 * kCacheLine / kSpan;
  static constexpr int kFetchesPerSpan = 2;

  // How many spans of totals are kept: a vector of groups of 64 for the most rows.
  static constexpr int kCapacity = kMaxUntransposedRows * V::kLanes * 64 / kSpan;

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
        B::round(product, k, group, pieces);
        const int64_t first = (group - groups.begin) * group_spans;
        const Section section = {weights.codes + k * stride + first_byte + first * kSpan / 2, stride,
                                 product.depth - k, smaller(spans - first, V::kLanes * group_spans),
                                 static_cast<uint32_t>(group_spans)};
        multiply_section(section, pieces, product.rows, totals + first * product.rows, next_band);
      }
    }
    B::write(totals, spans, product.rows, product.y + 2 * first_byte, product.width);
  }

  static ABELE_INLINE void multiply_section(const Section& section, const BandPiece* pieces, int64_t x_rows,
                                            SpanTotals* totals, Prefetcher& next_band) {
    // A cache line at a time, because rows that lie a power of two apart evict one another.
    for (int64_t span = 0; span < section.spans; span += kLineSpans) {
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
        B::unpack_span(rows, span, vectors);
        ABELE_UNROLL
        for (int v = 0; v < kSpanVectors; ++v)
          panels[span][v / T::kVectors][step][v % T::kVectors] = vectors[v];
      }
    }
  }

  template <int kRows>
  static __attribute__((noinline)) void multiply_tiles(const BandPiece* pieces, int64_t lane,
                                                       const SpanPanels& panels, SpanTotals* totals) {
#pragma GCC unroll 1
    for (int panel = 0; panel < kSpanPanels; ++panel) {
      T::template multiply<kRows, 1, 0>(
          pieces, lane, panels[panel], [&](int m, int v, Floats sums) __attribute__((always_inline)) {
            totals[m][panel * T::kVectors + v] += B::scaled(sums, pieces[m], lane);
          });
    }
  }
};

}  // namespace
}  // namespace abele::matmul::rounded
