// Chooses the routines for a format.

#include "matmul/packed/activations.h"
#include "matmul/packed/floats.h"
#include "matmul/packed/rounded.h"
#include "matmul/packed/scales.h"
#include "matmul/packed/transposing.h"
#include "simd/target.h"

namespace abele {
namespace matmul::packed {
namespace {

using V = Target;

// AVX2 saturates a pair of products at 16 bits, and NEON takes both sides as signed.
constexpr int kLargestUnsigned = V::kIsa == Isa::kAvx512 ? UINT8_MAX : INT8_MAX;

template <int kBits, bool kTable, bool kSigned>
void choose_for_bytes(const Matrix& matrix, Kernels& kernels) {
  using Reader = Codes<V, kBits, kTable, kSigned>;
  const auto choose = [&](auto quads) {
    kernels.multiply_rounded = Rounded<V, quads.value, kSigned>::multiply;
    kernels.stream = Rounded<V, quads.value, kSigned>::template stream<Reader>;
  };
  matrix.run_columns == kStepColumns ? choose(Constant<kStepQuads>()) : choose(Constant<kStepQuads / 2>());
  kernels.unpack = Codes<V, kBits, kTable, false>::unpack;
  kernels.unpack_for_rounded = Reader::unpack;
  kernels.levels = {matrix.zero - (kSigned ? 128 : 0), matrix.zero, matrix.largest - matrix.zero, kSigned};
}

template <int kBits>
void choose_for_bits(const Matrix& matrix, Kernels& kernels) {
  if constexpr (kBits <= 4) {
    if (matrix.largest > kLargestUnsigned)
      return choose_for_bytes<kBits, true, (UINT8_MAX > kLargestUnsigned)>(matrix, kernels);
    if (matrix.has_table) return choose_for_bytes<kBits, true, false>(matrix, kernels);
  }
  choose_for_bytes<kBits, false, ((1 << kBits) - 1 > kLargestUnsigned)>(matrix, kernels);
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

  constexpr int kTop = kLargestUnsigned / 2;
  kernels.transpose_and_round = transpose_and_round<V, kTop>;
  kernels.transposed_levels = {kTop + 1, kTop, kTop, false};
  kernels.multiply_transposed = Rounded<V, kStepQuads, false>::multiply;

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
