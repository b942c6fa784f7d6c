// Reading and writing a few float32 or float16 elements, as floats. Float16 is rounded to nearest, ties to
// even.
#pragma once

#include "simd/target.h"

namespace abele::conv {
namespace {

typedef float Four __attribute__((vector_size(16)));
using Half = uint16_t;

// Keeps the compiler from reading a vector again for each of its uses, as x86 instructions can.
template <class Vector>
ABELE_INLINE Vector in_register(Vector value) {
#if defined(__F16C__) && !defined(ABELE_EMULATE_AVX512)
  asm("" : "+v"(value));
#endif
  return value;
}

ABELE_INLINE Four read_four(const float* source) { return load<Four>(source); }
ABELE_INLINE void write_four(float* target, Four values) { store(target, values); }

#if defined(__F16C__)

ABELE_INLINE Four widen_four(uint64_t halves) { return _mm_cvtph_ps(_mm_cvtsi64_si128(halves)); }
ABELE_INLINE uint64_t narrow_four(Four values) {
  return _mm_cvtsi128_si64(_mm_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(ABELE_TARGET_Neon)

ABELE_INLINE Four widen_four(uint64_t halves) { return vcvt_f32_f16(vcreate_f16(halves)); }
ABELE_INLINE uint64_t narrow_four(Four values) {
  return vget_lane_u64(vreinterpret_u64_f16(vcvt_f16_f32(values)), 0);
}

#else

ABELE_INLINE Four widen_four(uint64_t halves) {
  Half parts[4];
  store(parts, halves);
  return Portable::load_halves(parts);
}

ABELE_INLINE uint64_t narrow_four(Four values) {
  using Bits = Portable::Bits;
  const Bits magnitude = Bits(values) & 0x7FFFFFFF;
  const Bits normal = (magnitude - ((127 - 15) << 23) + 0x0FFF + (magnitude >> 13 & 1)) >> 13;
  // Floats from 0.5 on are as far apart as float16's subnormals, so the addition does the rounding.
  const Bits subnormal = Bits(Four(magnitude) + 0.5f) & 0x07FF;
  Bits half = Four(magnitude) < 0x1p-14f ? subnormal : normal;
  half = Four(magnitude) < 0x1p16f ? half : Bits{} + 0x7C00;
  half |= (Bits(magnitude > 0x7F800000) & 0x0200) | (Bits(values) >> 16 & 0x8000);
  return half[0] | uint64_t{half[1]} << 16 | uint64_t{half[2]} << 32 | uint64_t{half[3]} << 48;
}

#endif

ABELE_INLINE Four read_four(const Half* source) { return widen_four(load<uint64_t>(source)); }
ABELE_INLINE void write_four(Half* target, Four values) { store(target, narrow_four(values)); }

ABELE_INLINE void copy_one(const float* source, float* target) { *target = *source; }
ABELE_INLINE void copy_one(const Half* source, float* target) { *target = widen_four(*source)[0]; }
ABELE_INLINE void copy_one(const float* source, Half* target) { *target = narrow_four(Four{*source}); }

#if defined(__F16C__)

ABELE_INLINE __m256 read_eight(const float* source) { return load<__m256>(source); }
ABELE_INLINE __m256 read_eight(const Half* source) { return _mm256_cvtph_ps(load<__m128i>(source)); }
ABELE_INLINE void write_eight(float* target, __m256 values) { store(target, values); }
ABELE_INLINE void write_eight(Half* target, __m256 values) {
  store(target, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

#endif

template <class From, class To>
ABELE_INLINE void copy_eight(const From* source, To* target) {
#if defined(__F16C__)
  write_eight(target, read_eight(source));
#else
  write_four(target, read_four(source));
  write_four(target + 4, read_four(source + 4));
#endif
}

// Every second element. The second read starts early, so as to end on the last one that is wanted.
template <class Element>
ABELE_INLINE void copy_alternate_four(const Element* source, float* target) {
  const Four low = read_four(source), high = read_four(source + 3);
  write_four(target, Four{low[0], low[2], high[1], high[3]});
}

template <class Element>
ABELE_INLINE void copy_alternate_eight(const Element* source, float* target) {
#if defined(__F16C__)
  const __m256 mixed = _mm256_shuffle_ps(read_eight(source), read_eight(source + 7), 0b11011000);
  store(target, _mm256_permute4x64_pd(__m256d(mixed), 0b11011000));
#else
  copy_alternate_four(source, target);
  copy_alternate_four(source + 8, target + 4);
#endif
}

// Four elements that lie `stride` apart.
ABELE_INLINE Four read_spaced(const float* source, int64_t stride) {
  return Four{source[0], source[stride], source[2 * stride], source[3 * stride]};
}

ABELE_INLINE Four read_spaced(const Half* source, int64_t stride) {
  return widen_four(source[0] | uint64_t{source[stride]} << 16 | uint64_t{source[2 * stride]} << 32 |
                    uint64_t{source[3 * stride]} << 48);
}

ABELE_INLINE void write_spaced(float* target, int64_t stride, Four values) {
  ABELE_UNROLL
  for (int i = 0; i < 4; ++i) target[i * stride] = values[i];
}

ABELE_INLINE void write_spaced(Half* target, int64_t stride, Four values) {
  const uint64_t halves = narrow_four(values);
  ABELE_UNROLL
  for (int i = 0; i < 4; ++i) target[i * stride] = halves >> 16 * i;
}

}  // namespace
}  // namespace abele::conv
