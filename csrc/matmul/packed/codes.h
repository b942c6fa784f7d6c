// Reading the codes of a tile as bytes.
#pragma once

#include "matmul/packed/routines.h"
#include "simd/vector.h"

namespace abele::matmul::packed {
namespace {

constexpr uint32_t kEveryByte = 0x01010101;

// With kSigned, 128 is taken off each byte.
template <class V, int kBits, bool kTable, bool kSigned>
class Codes {
  using Bits = typename V::Bits;
  static constexpr int kLowBits = kBits == 8 ? 8 : kBits >= 4 ? 4 : 2, kHighBits = kBits - kLowBits;
  static constexpr uint32_t kSigns = kSigned ? 0x80 * kEveryByte : 0;

 public:
  static constexpr int kStepBytes = kBits * kQuadBytes;

  explicit ABELE_INLINE Codes(const Matrix& matrix) : table_(V::load_repeated(matrix.table) ^ kSigns) {}

  // A quad of the rows whose first lane is at `step`.
  ABELE_INLINE Bits operator()(const char* step, int quad) const {
    Bits codes = plane<kLowBits, 0>(step, quad);
    if constexpr (kHighBits > 0) codes |= plane<kHighBits, kLowBits>(step + kLowBits * kQuadBytes, quad);
    return kTable ? V::look_up(table_, codes) : codes ^ kSigns;
  }

  static void unpack(const Matrix& matrix, const char* step, int64_t steps, float* lines) {
    const Codes codes(matrix);
    for (; steps > 0; --steps, step += kStepBytes, lines += kStepQuads * kStripWidth) {
      for (int lane = 0; lane < kTileRows; lane += V::kLanes) {
        Bits quads[kStepQuads];
        ABELE_UNROLL
        for (int quad = 0; quad < kStepQuads; ++quad) quads[quad] = codes(step + 4 * lane, quad);
        ABELE_UNROLL
        for (int quad = 0; quad < kStepQuads; ++quad) store(lines + quad * kStripWidth + lane, quads[quad]);
      }
    }
  }

 private:
  // The kWidth bits that a plane has of each code, moved to bit kPlace.
  template <int kWidth, int kPlace>
  static ABELE_INLINE Bits plane(const char* start, int quad) {
    const Bits words = load<Bits>(start + quad * kWidth / 8 * kQuadBytes);
    const int shift = quad * kWidth % 8 - kPlace;
    return (shift >= 0 ? words >> shift : words << -shift) & (((1 << kWidth) - 1) << kPlace) * kEveryByte;
  }

  Bits table_;
};

}  // namespace
}  // namespace abele::matmul::packed
