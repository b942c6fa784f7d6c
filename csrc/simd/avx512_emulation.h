// AVX-512 intrinsics on an AVX2 machine, so that the AVX-512 source can be tested there.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE  // Or the unrolled loops take many minutes to compile.
#include <simde/x86/avx512.h>

// SIMDe 0.7 lacks those below.

#ifndef _mm512_maskz_loadu_epi32
#define _mm512_maskz_loadu_epi32 emulated_maskz_loadu_epi32
static inline simde__m512i emulated_maskz_loadu_epi32(simde__mmask16 mask, const void* source) {
  int32_t lanes[16] = {};
  for (int lane = 0; lane < 16; ++lane) {
    if (mask >> lane & 1) __builtin_memcpy(lanes + lane, static_cast<const char*>(source) + 4 * lane, 4);
  }
  return simde_mm512_loadu_si512(lanes);
}
#endif

#ifndef _mm512_dpwssd_epi32
#define _mm512_dpwssd_epi32(sums, a, b) simde_mm512_add_epi32(sums, simde_mm512_madd_epi16(a, b))
#endif

#ifndef _mm512_cvtph_ps
#define _mm512_cvtph_ps emulated_cvtph_ps
static inline simde__m512 emulated_cvtph_ps(__m256i halves) {
  const __m256 parts[] = {_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 0)),
                          _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
  return simde_mm512_loadu_ps(parts);
}
#endif

#ifndef _mm512_cvtps_epi32
#define _mm512_cvtps_epi32 emulated_cvtps_epi32
static inline simde__m512i emulated_cvtps_epi32(simde__m512 floats) {
  float lanes[16];
  simde_mm512_storeu_ps(lanes, floats);
  const __m256i parts[] = {_mm256_cvtps_epi32(_mm256_loadu_ps(lanes)),
                           _mm256_cvtps_epi32(_mm256_loadu_ps(lanes + 8))};
  return simde_mm512_loadu_si512(parts);
}
#endif

#ifndef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32
static inline simde__m512i emulated_cvtepi8_epi32(__m128i bytes) {
  const __m256i parts[] = {_mm256_cvtepi8_epi32(bytes), _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8))};
  return simde_mm512_loadu_si512(parts);
}
#endif

#ifndef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32 emulated_cvtepu16_epi32
static inline simde__m512i emulated_cvtepu16_epi32(__m256i words) {
  const __m256i parts[] = {_mm256_cvtepu16_epi32(_mm256_extracti128_si256(words, 0)),
                           _mm256_cvtepu16_epi32(_mm256_extracti128_si256(words, 1))};
  return simde_mm512_loadu_si512(parts);
}
#endif
