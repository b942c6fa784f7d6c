// Four lanes of the compiler's own vectors: SSE2 on x86-64, NEON on AArch64, scalars where there is
// nothing better. vector.h describes the members.
#pragma once

#include "simd/vector.h"

namespace abele {
namespace {

struct Portable {
  static constexpr int kLanes = 4;
  static constexpr int kRegisters = 16;
  typedef float Floats __attribute__((vector_size(16)));
  typedef int32_t Ints __attribute__((vector_size(16)));
  typedef uint32_t Bits __attribute__((vector_size(16)));

  static ABELE_INLINE Floats broadcast(float value) { return Floats{value, value, value, value}; }

  static ABELE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

  static ABELE_INLINE Bits load_first(const void* source, int count) {
    Bits bits = {};
    ABELE_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lane < count) bits[lane] = load<uint32_t>(static_cast<const char*>(source) + 4 * lane);
    }
    return bits;
  }

  static ABELE_INLINE Floats load_halves(const uint16_t* source) {
    const Bits half = {source[0], source[1], source[2], source[3]};
    const Bits magnitude = half & 0x7FFF;
    const Bits is_subnormal = Bits(Ints(magnitude) < 0x0400);
    const Bits is_not_finite = Bits(Ints(magnitude) >= 0x7C00);
    const Bits normal = ((magnitude << 13) + ((127 - 15) << 23)) | (is_not_finite & 0x7F800000);
    // By way of an integer, because XLA's threads read float32 subnormals as zero.
    const Bits subnormal = Bits(to_floats<Portable>(magnitude) * 0x1p-24f);
    return Floats(((half & 0x8000) << 16) | (is_subnormal & subnormal) | (~is_subnormal & normal));
  }

  // SSE2 cannot shift each lane by its own amount.
  static ABELE_INLINE Floats load_codes(const uint16_t* source) {
    const Bits in_place = Bits{0xF000, 0x0F00, 0x00F0, 0x000F} & uint32_t{*source};
    return to_floats<Portable>(in_place) * Floats{0x1p-12f, 0x1p-8f, 0x1p-4f, 1};
  }

  static ABELE_INLINE Floats pick(const float* table, Ints index) {
    return Floats{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
  }
};

}  // namespace
}  // namespace abele
