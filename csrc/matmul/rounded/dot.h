// Rounded rows, one at a time, times transposed weights: each output is a dot product along a row of
// codes, which are read in order and never stored.
//
// A row of x is kept in sections of kLanes groups, each of them these vectors:
//
//   the groups' steps; their sums, for the biases; their bytes, in the order that the codes come in
#pragma once

#include "matmul/rounded/rounding.h"
#include "matmul/weights.h"

namespace abele::matmul::rounded {
namespace {

template <class V>
class Dot {
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;
  using Bits = typename V::Bits;

  static constexpr int kHeaderVectors = 2;

  static ABELE_INLINE int64_t section_vectors(const Weights& weights) {
    return kHeaderVectors + weights.group_size / 4;
  }

 public:
  static int64_t rounded_bytes(const Product& product) {
    return divide_up(product.weights.groups, V::kLanes) * section_vectors(product.weights) * sizeof(Bits);
  }

  static void round(const Product& product, int64_t row, char* rounded) {
    const Weights weights = product.weights;
    const int64_t words = weights.group_size / 4;
    for (int64_t group = 0; group < weights.groups; group += V::kLanes) {
      Floats values[kMaxGroupSize];
      load_runs<V>(product.x + row * product.depth + group * weights.group_size, weights.group_size,
                   weights.groups - group, weights.group_size, values);
      const Rounder<V> rounder(values, weights.group_size);
      typename V::Sums sums = {};
      for (int64_t i = 0; i < words; ++i) {
        const Bits word = weights.bits == 4 ? rounder.word_for_nibbles(i) : rounder.word(i);
        sums = V::add_products(sums, Bits{} + 0x01010101, word);
        for (uint64_t lane = 0; lane < V::kLanes; ++lane) {
          // A chunk of 4-bit codes meets two vectors: one for its even nibbles and one for its odd.
          const uint64_t straight = lane * words + i, pair = straight / 2;
          const uint64_t split = (pair / V::kLanes * 2 + i % 2) * V::kLanes + pair % V::kLanes;
          store(rounded + kHeaderVectors * sizeof(Bits) + 4 * (weights.bits == 4 ? split : straight),
                word[lane]);
        }
      }
      store(rounded, rounder.step());
      store(rounded + sizeof(Bits), to_floats<V>(V::widen(sums)) * rounder.step());
      rounded += section_vectors(weights) * sizeof(Bits);
    }
  }

  static void run(const Product& product, const char* rounded, Range outputs) {
    if (product.weights.bits == 4) {
      multiply_codes<4>(product, rounded, outputs);
    } else {
      multiply_codes<8>(product, rounded, outputs);
    }
  }

 private:
  template <int kBits, bool kMixed>
  using SectionGroups = LaneGroups<V, 32 / kBits, V::kLanes * kMaxGroupSize, kMixed>;

  template <int kBits>
  static void multiply_codes(const Product& product, const char* rounded, Range outputs) {
    if (mixes_groups(product.weights, 32 / kBits * V::kLanes)) {
      multiply<kBits, true>(product, rounded, outputs);
    } else {
      multiply<kBits, false>(product, rounded, outputs);
    }
  }

  template <int kBits, bool kMixed>
  static __attribute__((noinline)) void multiply(const Product& product, const char* rounded, Range outputs) {
    const Weights weights = product.weights;
    const SectionGroups<kBits, kMixed> lane_groups(weights, {0, V::kLanes * weights.group_size});
    const int64_t x_bytes = rounded_bytes(product);
    for (int64_t row = outputs.begin; row < outputs.end; row += kDotAlignment) {
      for (int64_t m = 0; m < product.rows; ++m) {
        const auto* x = reinterpret_cast<const Bits*>(rounded + m * x_bytes);
        float* y = product.y + m * product.width;
        if (row + kDotAlignment <= outputs.end) {
          multiply_tile<kBits, kDotAlignment>(weights, lane_groups, x, row, y);
        } else {
          for (int64_t last = row; last < outputs.end; ++last)
            multiply_tile<kBits, 1>(weights, lane_groups, x, last, y);
        }
      }
    }
  }

  template <int kBits, int kRows, class Groups>
  static ABELE_INLINE void multiply_tile(const Weights& weights, const Groups& lane_groups, const Bits* x,
                                         int64_t row, float* y) {
    const int64_t stride = row_bytes(weights);
    const char* codes = weights.codes + row * stride;
    // The rows of a tile are one run of memory, so later tiles can be fetched in order.
    int64_t ahead = (row + kRows) * stride + kPrefetchBytes;
    const int64_t groups_ahead = kRows * weights.groups + kPrefetchBytes / 16;

    Floats totals[kRows] = {};
    for (int64_t group = 0; group < weights.groups; group += V::kLanes) {
      const int64_t groups = smaller(V::kLanes, weights.groups - group);
      // Lanes past the end of the row hold the next row's parameters, which need not be finite.
      const Ints present = lane_numbers<V>() < static_cast<int32_t>(groups);
      const auto parameters = [&](const void* array, int w) __attribute__((always_inline)) {
        if (w == 0)
          prefetch(array, (row * weights.groups + kRows * group + groups_ahead) * parameter_bytes(weights));
        return Floats(Ints(load_parameters<V>(weights, array, (row + w) * weights.groups + group)) & present);
      };
      alignas(Floats) float factors[kRows + 1][V::kLanes];  // `pick` may read past the last.
      ABELE_UNROLL
      for (int w = 0; w < kRows; ++w) {
        store(factors[w], parameters(weights.scale, w) * Floats(x[0]));
        if (kBits == 4) totals[w] = V::multiply_add(parameters(weights.bias, w), Floats(x[1]), totals[w]);
      }
      x += kHeaderVectors;

      const auto add_chunk = [&](int64_t chunk, const auto& load_codes) __attribute__((always_inline)) {
        ABELE_UNROLL
        for (size_t byte = 0; byte < kRows * sizeof(Bits); byte += kCacheLine)
          prefetch(weights.codes, ahead + byte);
        ABELE_UNROLL
        for (int w = 0; w < kRows; ++w) {
          const Floats sums = to_floats<V>(products<kBits>(load_codes(codes + w * stride), x));
          totals[w] = V::multiply_add(sums, lane_groups.spread(factors[w], chunk), totals[w]);
        }
        x += 8 / kBits;
      };
      const uint64_t lanes = static_cast<uint64_t>(groups * weights.group_size) / (32 / kBits);
      for (uint64_t chunk = 0; chunk < lanes / V::kLanes; ++chunk) {
        add_chunk(chunk, [](const char* source) { return load<Bits>(source); });
        codes += sizeof(Bits);
        ahead += kRows * sizeof(Bits);
      }
      if (lanes % V::kLanes != 0) {
        add_chunk(lanes / V::kLanes,
                  [&](const char* source) { return V::load_first(source, lanes % V::kLanes); });
      }
    }
    ABELE_UNROLL
    for (int w = 0; w < kRows; ++w) y[row + w] = sum_lanes<V>(totals[w]);
  }

  template <int kBits>
  static ABELE_INLINE Ints products(Bits codes, const Bits* x) {
    if constexpr (kBits == 8) return V::signed_products(codes, x[0]);
    const typename V::Sums even = V::add_products(typename V::Sums{}, nibbles(codes, 0), x[0]);
    return V::widen(V::add_products(even, nibbles(codes, 1), x[1]));
  }
};

}  // namespace
}  // namespace abele::matmul::rounded
