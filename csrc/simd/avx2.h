// AVX2 with FMA and F16C. vector.h describes the members.
#pragma once

#include <immintrin.h>

#include "simd/vector.h"

namespace abele {
namespace {

struct Avx2 {
  static constexpr int kLanes = 8;
  static constexpr int kRegisters = 16;
  typedef float Floats __attribute__((vector_size(32)));
  typedef int32_t Ints __attribute__((vector_size(32)));
  typedef uint32_t Bits __attribute__((vector_size(32)));

  static ABELE_INLINE Floats broadcast(float value) { return _mm256_set1_ps(value); }

  static ABELE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static ABELE_INLINE Bits load_first(const void* source, int count) {
    const Ints wanted = Ints{0, 1, 2, 3, 4, 5, 6, 7} < count;
    return Bits(_mm256_maskload_epi32(static_cast<const int*>(source), __m256i(wanted)));
  }

  static ABELE_INLINE Floats load_halves(const uint16_t* source) {
    return _mm256_cvtph_ps(load<__m128i>(source));
  }

  static ABELE_INLINE Floats load_codes(const uint16_t* source) {
    const Bits words = Bits(_mm256_set1_epi32(load<int32_t>(source)));
    return to_floats<Avx2>((words >> Bits{12, 8, 4, 0, 28, 24, 20, 16}) & 15);
  }

  // Four entries fit each half of the vector, and a shuffle within halves is the cheaper kind.
  static ABELE_INLINE Floats pick(const float* table, Ints index) {
    return _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(table)), __m256i(index));
  }
};

}  // namespace
}  // namespace abele
