// The inner loop of the blocked products: some rows of bytes times a panel of unpacked 4-bit codes.
//
// A sum starts at -8 * sum(x), which centres the codes on zero. That keeps 64 products within two halves
// of 16 bits, so an instruction set without 32-bit sums widens them only once.
#pragma once

#include "matmul/rounded/rounding.h"

namespace abele::matmul::rounded {
namespace {

constexpr int kMaxPieceDepth = 64;
constexpr float kCentre = 8;

// kDepth rounded activations of each of kLanes runs.
template <class V, int kDepth>
struct alignas(typename V::Bits) Piece {
  static_assert(kDepth <= kMaxPieceDepth);
  uint32_t words[kDepth / 4][V::kLanes];
  uint32_t start[V::kLanes];
  float step[V::kLanes];
  float extra[V::kLanes];  // What the biases need, which is the caller's business.

  // Takes its words from `word_at`. Returns the sum of the bytes.
  template <class WordAt>
  ABELE_INLINE typename V::Floats fill(typename V::Floats steps, const WordAt& word_at) {
    typename V::Sums sums = {};
    ABELE_UNROLL
    for (int i = 0; i < kDepth / 4; ++i) {
      const typename V::Bits word = word_at(i);
      store(words[i], word);
      sums = V::add_products(sums, typename V::Bits{} + 0x08080808, word);
    }
    store(start, -sums);
    store(step, steps);
    return to_floats<V>(V::widen(sums)) / kCentre;
  }
};

template <class V>
struct Tile {
  // The sums take half of the registers.
  static constexpr int kRows = V::kLanes == 16 ? 8 : 4;
  static constexpr int kVectors = V::kRegisters / 2 / kRows;
  static constexpr int kWidth = kVectors * V::kLanes;

  // Four rows of the right-hand side, with a lane for each column.
  using PanelRow = typename V::Bits[kVectors];

  // Row m of x is lane `lane + m * kLaneStep` of `pieces[m * kPieceStep]`. Calls `use(m, v, sums)` with
  // the sums of x * (code - 8) for each row and each vector of the panel.
  template <int kUsedRows, int kPieceStep, int kLaneStep, int kDepth, class Use>
  static ABELE_INLINE void multiply(const Piece<V, kDepth>* pieces, int64_t lane, const PanelRow* panel,
                                    const Use& use) {
    using Bits = typename V::Bits;
    typename V::Sums sums[kUsedRows][kVectors];
    ABELE_UNROLL
    for (int m = 0; m < kUsedRows; ++m) {
      const Bits start = Bits{} + pieces[m * kPieceStep].start[lane + m * kLaneStep];
      ABELE_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[m][v] = typename V::Sums(start);
    }
    const uint32_t* words = pieces->words[0] + lane;
    constexpr int kRowStride = kPieceStep * sizeof *pieces / sizeof *words + kLaneStep;
    ABELE_UNROLL
    for (int i = 0; i < kDepth / 4; ++i, words += V::kLanes) {
      ABELE_UNROLL
      for (int m = 0; m < kUsedRows; ++m) {
        const Bits x = Bits{} + load<uint32_t>(words + m * kRowStride);
        ABELE_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[m][v] = V::add_products(sums[m][v], panel[i][v], x);
      }
    }
    ABELE_UNROLL
    for (int m = 0; m < kUsedRows; ++m) {
      ABELE_UNROLL
      for (int v = 0; v < kVectors; ++v) use(m, v, to_floats<V>(V::widen(sums[m][v])));
    }
  }
};

}  // namespace
}  // namespace abele::matmul::rounded
