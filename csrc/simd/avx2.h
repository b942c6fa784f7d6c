// AVX2 with FMA and F16C. vector.h describes the members.
#pragma once

#include <immintrin.h>

#include "simd/vector.h"

namespace abele {
namespace {

struct Avx2 {
  static constexpr Isa kIsa = Isa::kAvx2;
  static constexpr int kLanes = 8;
  static constexpr int kRegisters = 16;
  typedef float Floats __attribute__((vector_size(32)));
  typedef int32_t Ints __attribute__((vector_size(32)));
  typedef uint32_t Bits __attribute__((vector_size(32)));
  typedef uint16_t Sums __attribute__((vector_size(32)));

  static ABELE_INLINE Floats broadcast(float value) { return _mm256_set1_ps(value); }

  static ABELE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static ABELE_INLINE Bits load_first(const void* source, int count) {
    const Ints wanted = Ints{0, 1, 2, 3, 4, 5, 6, 7} < count;
    return Bits(_mm256_maskload_epi32(static_cast<const int*>(source), __m256i(wanted)));
  }

  static ABELE_INLINE Floats load_halves(const uint16_t* source) {
    return _mm256_cvtph_ps(load<__m128i>(source));
  }

  static ABELE_INLINE Floats load_bfloat16s(const uint16_t* source) {
    return Floats(Bits(_mm256_cvtepu16_epi32(load<__m128i>(source))) << 16);
  }

  static ABELE_INLINE Bits load_repeated(const void* source) {
    return Bits(_mm256_broadcastsi128_si256(load<__m128i>(source)));
  }

  static ABELE_INLINE Bits look_up(Bits table, Bits indices) {
    return Bits(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
  }

  static ABELE_INLINE Bits keep(Bits bits) {
    asm("" : "+x"(bits));
    return bits;
  }

  static ABELE_INLINE Floats load_codes(const uint16_t* source) {
    const Bits words = Bits(_mm256_set1_epi32(load<int32_t>(source)));
    return to_floats<Avx2>((words >> Bits{12, 8, 4, 0, 28, 24, 20, 16}) & 15);
  }

  // Four entries fit each half of the vector, and a shuffle within halves is the cheaper kind.
  static ABELE_INLINE Floats pick(const float* table, Ints index) {
    return _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(table)), __m256i(index));
  }

  static ABELE_INLINE Floats load_bytes(const int8_t* source) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(source))));
  }

  static ABELE_INLINE void load_columns(const char* source, int64_t stride, Bits* columns) {
    __m256i rows[4];
    ABELE_UNROLL
    for (int r = 0; r < 4; ++r) {
      rows[r] =
          _mm256_setr_m128i(load<__m128i>(source + r * stride), load<__m128i>(source + (r + 4) * stride));
    }
    const __m256i left[] = {_mm256_unpacklo_epi32(rows[0], rows[1]), _mm256_unpacklo_epi32(rows[2], rows[3])};
    const __m256i right[] = {_mm256_unpackhi_epi32(rows[0], rows[1]),
                             _mm256_unpackhi_epi32(rows[2], rows[3])};
    columns[0] = Bits(_mm256_unpacklo_epi64(left[0], left[1]));
    columns[1] = Bits(_mm256_unpackhi_epi64(left[0], left[1]));
    columns[2] = Bits(_mm256_unpacklo_epi64(right[0], right[1]));
    columns[3] = Bits(_mm256_unpackhi_epi64(right[0], right[1]));
  }

  static ABELE_INLINE void interleave(const char* const* rows, Bits* vectors) {
    // The first eight bytes of two rows in one half, and their last eight in the other.
    const auto pair = [rows](int r) {
      const auto twice = [](const char* row) {
        return __m256d(_mm256_broadcastsi128_si256(load<__m128i>(row)));
      };
      return __m256i(_mm256_shuffle_pd(twice(rows[r]), twice(rows[r + 1]), 0b1100));
    };
    const __m256i first = pair(0), second = pair(2);
    const __m256i even = _mm256_unpacklo_epi8(first, second), odd = _mm256_unpackhi_epi8(first, second);
    vectors[0] = Bits(_mm256_unpacklo_epi8(even, odd));
    vectors[1] = Bits(_mm256_unpackhi_epi8(even, odd));
  }

  static ABELE_INLINE Ints round(Floats floats) { return Ints(_mm256_cvtps_epi32(floats)); }

  static ABELE_INLINE Bits pack_bytes(Ints a, Ints b, Ints c, Ints d) {
    const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(__m256i(a), __m256i(b)),
                                             _mm256_packs_epi32(__m256i(c), __m256i(d)));
    return Bits(_mm256_shuffle_epi8(bytes, __m256i((lane_numbers<Avx2>() & 3) * 0x01010101 + 0x0C080400)));
  }

  static ABELE_INLINE Sums add_products(Sums sums, Bits codes, Bits x) {
    sums += Sums(_mm256_maddubs_epi16(__m256i(codes), __m256i(x)));
    // Or the compiler regroups a long sum into a tree, whose leaves do not fit the registers.
    asm("" : "+x"(sums));
    return sums;
  }

  static ABELE_INLINE Ints widen(Sums sums) {
    return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
  }

  static ABELE_INLINE Ints add_word_products(Ints sums, Bits a, Bits b) {
    return Ints(keep(Bits(sums) + Bits(_mm256_madd_epi16(__m256i(a), __m256i(b)))));
  }

  // The instruction takes one side as unsigned, so that side hands its signs to the other.
  static ABELE_INLINE Ints signed_products(Bits a, Bits b) {
    return widen(
        Sums(_mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(a)), _mm256_sign_epi8(__m256i(b), __m256i(a)))));
  }
};

}  // namespace
}  // namespace abele
