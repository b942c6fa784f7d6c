// Four lanes of the compiler's own vectors: SSE2 on x86-64, NEON on AArch64, scalars where there is
// nothing better. vector.h describes the members.
#pragma once

#include "simd/vector.h"

namespace abele {
namespace {

struct Portable {
  static constexpr Isa kIsa = Isa::kPortable;
  static constexpr int kLanes = 4;
  static constexpr int kRegisters = 16;
  typedef float Floats __attribute__((vector_size(16)));
  typedef int32_t Ints __attribute__((vector_size(16)));
  typedef uint32_t Bits __attribute__((vector_size(16)));
  typedef uint16_t Sums __attribute__((vector_size(16)));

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

  static ABELE_INLINE Floats load_bfloat16s(const uint16_t* source) {
    return Floats(Bits{source[0], source[1], source[2], source[3]} << 16);
  }

  static ABELE_INLINE Bits load_repeated(const void* source) { return load<Bits>(source); }

  // Out of line, since it is long, and slow either way.
  static __attribute__((noinline, const)) Bits look_up(Bits table, Bits indices) {
    uint8_t entries[16], bytes[16];
    store(entries, table);
    store(bytes, indices);
    for (uint8_t& byte : bytes) byte = entries[byte];
    return load<Bits>(bytes);
  }

  static ABELE_INLINE Bits keep(Bits bits) { return bits; }

  // SSE2 cannot shift each lane by its own amount.
  static ABELE_INLINE Floats load_codes(const uint16_t* source) {
    const Bits in_place = Bits{0xF000, 0x0F00, 0x00F0, 0x000F} & uint32_t{*source};
    return to_floats<Portable>(in_place) * Floats{0x1p-12f, 0x1p-8f, 0x1p-4f, 1};
  }

  static ABELE_INLINE Floats pick(const float* table, Ints index) {
    return Floats{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
  }

  static ABELE_INLINE Floats load_bytes(const int8_t* source) {
    return to_floats<Portable>(Ints{source[0], source[1], source[2], source[3]});
  }

  static ABELE_INLINE void load_columns(const char* source, int64_t stride, Bits* columns) {
    Bits rows[4];
    ABELE_UNROLL
    for (int r = 0; r < 4; ++r) rows[r] = load<Bits>(source + r * stride);
    ABELE_UNROLL
    for (int c = 0; c < 4; ++c) columns[c] = Bits{rows[0][c], rows[1][c], rows[2][c], rows[3][c]};
  }

  static ABELE_INLINE void interleave(const char* const* rows, Bits* vectors) {
    ABELE_UNROLL
    for (int byte = 0; byte < 4; ++byte) {
      const auto of = [&](int r) { return Ints(load<Bits>(rows[r]) >> 8 * byte); };
      vectors[byte] = pack_bytes(of(0), of(1), of(2), of(3));
    }
  }

  static ABELE_INLINE Ints round(Floats floats) {
    ABELE_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) floats[lane] = __builtin_rintf(floats[lane]);
    return __builtin_convertvector(floats, Ints);
  }

  static ABELE_INLINE Bits pack_bytes(Ints a, Ints b, Ints c, Ints d) {
    return (Bits(a) & 0xFF) | (Bits(b) & 0xFF) << 8 | (Bits(c) & 0xFF) << 16 | Bits(d) << 24;
  }

  static ABELE_INLINE Sums add_products(Sums sums, Bits codes, Bits x) {
    return sums + (Sums(codes) & 0xFF) * low_bytes(x) + (Sums(codes) >> 8) * high_bytes(x);
  }

  static ABELE_INLINE Ints widen(Sums sums) { return (Ints(Bits(sums) << 16) >> 16) + (Ints(sums) >> 16); }

  static ABELE_INLINE Ints signed_products(Bits a, Bits b) {
    return widen(low_bytes(a) * low_bytes(b) + high_bytes(a) * high_bytes(b));
  }

 private:
  typedef int16_t Shorts __attribute__((vector_size(16)));

  // The signed bytes of each 16 bits.
  static ABELE_INLINE Sums low_bytes(Bits bits) { return high_bytes(Bits(Sums(bits) << 8)); }
  static ABELE_INLINE Sums high_bytes(Bits bits) { return Sums(Shorts(bits) >> 8); }
};

}  // namespace
}  // namespace abele
