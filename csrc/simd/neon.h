// AArch64 NEON with the dot-product extension. vector.h describes the members.
#pragma once

#include <arm_neon.h>

#include "simd/portable.h"

namespace abele {
namespace {

struct Neon : Portable {
  static constexpr Isa kIsa = Isa::kNeon;
  static constexpr int kRegisters = 32;
  using Sums = Bits;

  static ABELE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

  static ABELE_INLINE Floats load_halves(const uint16_t* source) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source)));
  }

  static ABELE_INLINE Floats load_bfloat16s(const uint16_t* source) {
    return Floats(vshll_n_u16(vld1_u16(source), 16));
  }

  static ABELE_INLINE Bits look_up(Bits table, Bits indices) {
    return Bits(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
  }

  static ABELE_INLINE Floats pick(const float* table, Ints index) {
    return Floats(vqtbl1q_u8(load<uint8x16_t>(table), uint8x16_t(index * 0x04040404 + 0x03020100)));
  }

  static ABELE_INLINE Floats load_bytes(const int8_t* source) {
    const int8x8_t bytes = vreinterpret_s8_u32(vdup_n_u32(load<uint32_t>(source)));
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
  }

  static ABELE_INLINE void load_columns(const char* source, int64_t stride, Bits* columns) {
    const auto row = [&](int r) { return load<uint32x4_t>(source + r * stride); };
    const uint32x4x2_t even = vzipq_u32(row(0), row(2)), odd = vzipq_u32(row(1), row(3));
    ABELE_UNROLL
    for (int half = 0; half < 2; ++half) {
      columns[2 * half] = vzip1q_u32(even.val[half], odd.val[half]);
      columns[2 * half + 1] = vzip2q_u32(even.val[half], odd.val[half]);
    }
  }

  static ABELE_INLINE void interleave(const char* const* rows, Bits* vectors) {
    const auto row = [&](int r) { return load<uint8x16_t>(rows[r]); };
    const uint8x16x2_t even = vzipq_u8(row(0), row(2)), odd = vzipq_u8(row(1), row(3));
    ABELE_UNROLL
    for (int half = 0; half < 2; ++half) {
      vectors[2 * half] = Bits(vzip1q_u8(even.val[half], odd.val[half]));
      vectors[2 * half + 1] = Bits(vzip2q_u8(even.val[half], odd.val[half]));
    }
  }

  static ABELE_INLINE Ints round(Floats floats) { return vcvtnq_s32_f32(floats); }

  static ABELE_INLINE Sums add_products(Sums sums, Bits codes, Bits x) {
    return Sums(vdotq_s32(int32x4_t(sums), int8x16_t(codes), int8x16_t(x)));
  }

  static ABELE_INLINE Ints widen(Sums sums) { return Ints(sums); }

  static ABELE_INLINE Ints signed_products(Bits a, Bits b) { return widen(add_products(Sums{}, a, b)); }
};

}  // namespace
}  // namespace abele
