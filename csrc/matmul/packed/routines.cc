// Chooses the routines for a format.

#include "matmul/packed/floats.h"
#include "matmul/packed/rounded.h"
#include "matmul/packed/scales.h"
#include "matmul/packed/transposing.h"
#include "simd/target.h"

namespace abele {
namespace matmul::packed {
namespace {

using V = Target;

// How many quads of bytes up to `largest` the instruction set can sum before it has to widen.
constexpr int narrow_quads(int largest) {
  if (V::kIsa == Isa::kAvx512) return kStepQuads;
  if (V::kIsa == Isa::kNeon) return largest <= INT8_MAX ? kStepQuads : kSignedBytes;
  // Each adds two products to 16 bits. The portable path is kept small, with no middle cases.
  for (int quads = kStepQuads; quads >= (V::kIsa == Isa::kAvx2 ? 1 : kStepQuads); quads /= 2) {
    if (quads * 2 * largest * 127 <= INT16_MAX) return quads;
  }
  return kSignedBytes;
}

template <int kBits, bool kTable, int kLargest>
void choose_for_bytes(const Matrix& matrix, Kernels& kernels) {
  constexpr int kNarrow = narrow_quads(kLargest);
  using Reader = Codes<V, kBits, kTable, kNarrow == kSignedBytes>;
  const auto choose = [&](auto quads) {
    using Products = Rounded<V, quads.value, (kNarrow < quads.value ? kNarrow : quads.value)>;
    kernels.multiply_rounded = Products::multiply;
    kernels.stream = Products::template stream<Reader>;
  };
  matrix.run_columns == kStepColumns ? choose(Constant<kStepQuads>()) : choose(Constant<kStepQuads / 2>());
  kernels.unpack = Codes<V, kBits, kTable, false>::unpack;
  kernels.unpack_for_rounded = Reader::unpack;
  kernels.rounded_zero = matrix.zero - (kNarrow == kSignedBytes ? 128 : 0);
}

template <int kBits>
void choose_for_bits(const Matrix& matrix, Kernels& kernels) {
  if constexpr (kBits <= 4) {
    if (matrix.has_table) {
      if (matrix.largest <= 64) return choose_for_bytes<kBits, true, 64>(matrix, kernels);
      if (matrix.largest <= 127) return choose_for_bytes<kBits, true, 127>(matrix, kernels);
      return choose_for_bytes<kBits, true, 255>(matrix, kernels);
    }
  }
  choose_for_bytes<kBits, false, (1 << kBits) - 1>(matrix, kernels);
}

Kernels choose(const Matrix& matrix) {
  Kernels kernels;
  kernels.fetches = [](int64_t rows) {
    return divide_up(rows, FloatPanels<V>::kMostRows) * kStripWidth / (2 * V::kLanes);
  };
  kernels.multiply_floats = FloatPanels<V>::multiply;
  kernels.round = round_chunk<V>;
  kernels.read_scales = Scales<V>::read;
  kernels.expand = FloatPanels<V>::expand;
  kernels.transpose = transpose<V>;

  // AVX2 multiplies seven bits a third faster than eight.
  constexpr int kTop = V::kIsa == Isa::kAvx2 ? 63 : 127, kNarrow = narrow_quads(2 * kTop + 1);
  constexpr int kZero = kNarrow == kSignedBytes ? 0 : kTop + 1;
  kernels.transpose_and_round = transpose_and_round<V, kTop, kZero>;
  kernels.transposed_zero = kZero;
  kernels.multiply_transposed = Rounded<V, kStepQuads, kNarrow>::multiply;

  with_constant<8>(matrix.bits, [&](auto bits) {
    if constexpr (bits.value >= 2 && bits.value != 7) choose_for_bits<bits.value>(matrix, kernels);
  });
  return kernels;
}

}  // namespace
}  // namespace matmul::packed

template <>
const matmul::packed::Routines& compiled_routines<matmul::packed::Routines, Target::kIsa>() {
  static constexpr matmul::packed::Routines routines = {matmul::packed::choose};
  return routines;
}

}  // namespace abele
