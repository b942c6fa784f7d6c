// One rounded row times untransposed 4-bit weights. Each code is used once, so the work waits for memory:
// a few stored rows at a time are read from end to end, and their sums wait in the first-level cache.
#pragma once

#include "matmul/rounded/band.h"
#include "simd/prefetcher.h"

namespace abele::matmul::rounded {
namespace {

template <class V>
class Streamed {
  using Bits = typename V::Bits;
  using B = Band<V>;
  using BandPiece = typename B::BandPiece;
  using SpanSums = typename V::Sums[B::kSpanVectors];

  static constexpr int kPassRows = 8;
  static constexpr int kSpanBytes = kSpan / 2;
  static constexpr int kMaxSpans = 4096 / kSpan;
  static_assert(kMaxSpans * kSpan >= V::kLanes * kMaxGroupSize);

  // Some whole groups of the columns.
  struct Strip {
    const char* codes;
    int64_t stride, spans, group_spans;
  };

 public:
  static void run(const Product& product, Range depth, Range columns) {
    const Range groups = groups_of(product.weights, columns);
    const int64_t most = kMaxSpans * kSpan / product.weights.group_size / V::kLanes * V::kLanes;
    const int64_t count = divide_up(groups.end - groups.begin, most);
    const int64_t width = divide_up(groups.end - groups.begin, count * V::kLanes) * V::kLanes;
    for (int64_t group = groups.begin; group < groups.end; group += width) {
      multiply_strip(product, depth, {group, smaller(group + width, groups.end)});
    }
  }

 private:
  static void multiply_strip(const Product& product, Range depth, Range groups) {
    const Weights weights = product.weights;
    const int64_t group_spans = weights.group_size / kSpan, count = groups.end - groups.begin;
    const Strip strip = {weights.codes + groups.begin * weights.group_size / 2, row_bytes(weights),
                         count * group_spans, group_spans};
    typename B::SpanTotals totals[kMaxSpans];
    SpanSums sums[kMaxSpans];
    __builtin_memset(totals, 0, strip.spans * sizeof totals[0]);
    __builtin_memset(sums, 0, strip.spans * sizeof sums[0]);

    for (int64_t k = depth.begin; k < depth.end; k += kBandRows) {
      BandPiece pieces[kMaxSpans / V::kLanes];
      for (int64_t group = 0; group < count; group += V::kLanes) {
        B::round(product, k, groups.begin + group, pieces + group / V::kLanes);
      }
      for (int64_t row = k; row < smaller(k + kBandRows, product.depth); row += kPassRows) {
        if (row + kPassRows <= product.depth) {
          add_rows<true>(strip, row, kPassRows, pieces, sums);
        } else {
          add_rows<false>(strip, row, product.depth - row, pieces, sums);
        }
      }
      for (uint64_t group = 0, span = 0; group < uint64_t(count); ++group) {
        const BandPiece& piece = pieces[group / V::kLanes];
        const auto start = typename V::Sums(Bits{} + piece.start[group % V::kLanes]);
        for (int64_t i = 0; i < group_spans; ++i, ++span) {
          ABELE_UNROLL
          for (int v = 0; v < B::kSpanVectors; ++v) {
            totals[span][v] +=
                B::scaled(to_floats<V>(V::widen(sums[span][v] + start)), piece, group % V::kLanes);
            sums[span][v] = typename V::Sums{};
          }
        }
      }
    }
    B::write(totals, strip.spans, 1, product.y + groups.begin * weights.group_size, product.width);
  }

  template <bool kWhole>
  static __attribute__((noinline)) void add_rows(const Strip strip, int64_t row, int64_t count,
                                                 const BandPiece* pieces, SpanSums* sums) {
    // Rows past the last meet zeros in x, so they may as well repeat it.
    const char* rows[kPassRows];
    ABELE_UNROLL
    for (int r = 0; r < kPassRows; ++r) {
      rows[r] = strip.codes + (row + (kWhole ? r : smaller(r, count - 1))) * strip.stride;
    }
    const int64_t first_word = row % kBandRows / 4;
    Prefetcher next_pass(rows[0], kPassRows * strip.stride, strip.spans * kSpanBytes, kPassRows,
                         strip.stride);
    next_pass.spread_over(strip.spans);

    for (uint64_t group = 0, span = 0; span < uint64_t(strip.spans); ++group) {
      Bits x[kPassRows / 4];
      ABELE_UNROLL
      for (int i = 0; i < kPassRows / 4; ++i) {
        x[i] = Bits{} + pieces[group / V::kLanes].words[first_word + i][group % V::kLanes];
      }
      for (const uint64_t end = span + strip.group_spans; span < end; ++span) {
        next_pass.fetch();
        SpanSums sum;
        ABELE_UNROLL
        for (int v = 0; v < B::kSpanVectors; ++v) sum[v] = sums[span][v];
        ABELE_UNROLL
        for (int i = 0; i < kPassRows / 4; ++i) {
          Bits vectors[B::kSpanVectors];
          B::unpack_span(rows + 4 * i, span, vectors);
          ABELE_UNROLL
          for (int v = 0; v < B::kSpanVectors; ++v) sum[v] = V::add_products(sum[v], vectors[v], x[i]);
        }
        ABELE_UNROLL
        for (int v = 0; v < B::kSpanVectors; ++v) sums[span][v] = sum[v];
      }
    }
  }
};

}  // namespace
}  // namespace abele::matmul::rounded
