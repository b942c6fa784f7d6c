// AVX-512F. vector.h describes the members.
#pragma once

#ifdef ABELE_EMULATE_AVX512
#include "simd/avx512_emulation.h"
#else
#include <immintrin.h>
#endif

#include "simd/vector.h"

namespace abele {
namespace {

struct Avx512 {
  static constexpr int kLanes = 16;
  static constexpr int kRegisters = 32;
  typedef float Floats __attribute__((vector_size(64)));
  typedef int32_t Ints __attribute__((vector_size(64)));
  typedef uint32_t Bits __attribute__((vector_size(64)));

  static ABELE_INLINE Floats broadcast(float value) { return _mm512_set1_ps(value); }

  static ABELE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  static ABELE_INLINE Bits load_first(const void* source, int count) {
    return Bits(_mm512_maskz_loadu_epi32(static_cast<uint16_t>((1u << count) - 1), source));
  }

  static ABELE_INLINE Floats load_halves(const uint16_t* source) {
    return _mm512_cvtph_ps(load<__m256i>(source));
  }

  static ABELE_INLINE Floats load_codes(const uint16_t* source) {
    const Bits words = Bits(
        _mm512_mask_set1_epi32(_mm512_set1_epi32(load<int32_t>(source)), 0xFF00, load<int32_t>(source + 2)));
    return to_floats<Avx512>((words >> Bits{12, 8, 4, 0, 28, 24, 20, 16, 12, 8, 4, 0, 28, 24, 20, 16}) & 15);
  }

  static ABELE_INLINE Floats pick(const float* table, Ints index) {
    return _mm512_permutexvar_ps(__m512i(index), _mm512_loadu_ps(table));
  }
};

}  // namespace
}  // namespace abele
