// Rounded rows times untransposed 4-bit weights. Here the scale changes along the sum, so it moves to the
// side of x, and what is rounded is their product: once for each group and each band of 64 stored rows.
//
//   sum(x * (code * scale + bias)) = sum((x * scale) * (code - 8)) + sum(x * (8 * scale + bias))
#pragma once

#include "matmul/rounded/tile.h"
#include "matmul/weights.h"

namespace abele::matmul::rounded {
namespace {

template <class V>
struct Band {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  using BandPiece = Piece<V, kBandRows>;

  static constexpr int kSpanVectors = kSpan / V::kLanes;

  // A span's columns, in the order that unpacking leaves them.
  using SpanTotals = Floats[kSpanVectors];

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

  static ABELE_INLINE Floats scaled(Floats sums, const BandPiece& piece, int64_t lane) {
    return V::multiply_add(sums, V::broadcast(piece.step[lane]), V::broadcast(piece.extra[lane]));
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
