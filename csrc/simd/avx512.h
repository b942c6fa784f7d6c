// AVX-512 F, BW and VNNI. vector.h describes the members.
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
  static constexpr Isa kIsa = Isa::kAvx512;
  static constexpr int kLanes = 16;
  static constexpr int kRegisters = 32;
  typedef float Floats __attribute__((vector_size(64)));
  typedef int32_t Ints __attribute__((vector_size(64)));
  typedef uint32_t Bits __attribute__((vector_size(64)));
  using Sums = Bits;

  static ABELE_INLINE Floats broadcast(float value) { return _mm512_set1_ps(value); }

  static ABELE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  static ABELE_INLINE Bits load_first(const void* source, int count) {
    return Bits(_mm512_maskz_loadu_epi32(static_cast<uint16_t>((1u << count) - 1), source));
  }

  static ABELE_INLINE Floats load_halves(const uint16_t* source) {
    return _mm512_cvtph_ps(load<__m256i>(source));
  }

  static ABELE_INLINE Floats load_bfloat16s(const uint16_t* source) {
    return Floats(Bits(_mm512_cvtepu16_epi32(load<__m256i>(source))) << 16);
  }

  static ABELE_INLINE Bits load_repeated(const void* source) {
    return Bits(_mm512_broadcast_i32x4(load<__m128i>(source)));
  }

  static ABELE_INLINE Bits look_up(Bits table, Bits indices) {
    return Bits(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
  }

  static ABELE_INLINE Bits keep(Bits bits) { return bits; }

  static ABELE_INLINE Floats load_codes(const uint16_t* source) {
    const Bits words = Bits(
        _mm512_mask_set1_epi32(_mm512_set1_epi32(load<int32_t>(source)), 0xFF00, load<int32_t>(source + 2)));
    return to_floats<Avx512>((words >> Bits{12, 8, 4, 0, 28, 24, 20, 16, 12, 8, 4, 0, 28, 24, 20, 16}) & 15);
  }

  static ABELE_INLINE Floats pick(const float* table, Ints index) {
    return _mm512_permutexvar_ps(__m512i(index), _mm512_loadu_ps(table));
  }

  static ABELE_INLINE Floats load_bytes(const int8_t* source) {
    return to_floats<Avx512>(Ints(_mm512_cvtepi8_epi32(load<__m128i>(source))));
  }

  static ABELE_INLINE void load_columns(const char* source, int64_t stride, Bits* columns) {
    __m512i rows[4];
    ABELE_UNROLL
    for (int r = 0; r < 4; ++r) {
      const char* row = source + r * stride;
      rows[r] = load_quarters(row, row + 4 * stride, row + 8 * stride, row + 12 * stride);
    }
    const __m512i left[] = {_mm512_unpacklo_epi32(rows[0], rows[1]), _mm512_unpacklo_epi32(rows[2], rows[3])};
    const __m512i right[] = {_mm512_unpackhi_epi32(rows[0], rows[1]),
                             _mm512_unpackhi_epi32(rows[2], rows[3])};
    columns[0] = Bits(_mm512_unpacklo_epi64(left[0], left[1]));
    columns[1] = Bits(_mm512_unpackhi_epi64(left[0], left[1]));
    columns[2] = Bits(_mm512_unpacklo_epi64(right[0], right[1]));
    columns[3] = Bits(_mm512_unpackhi_epi64(right[0], right[1]));
  }

  static ABELE_INLINE void interleave(const char* const* rows, Bits* vectors) {
    const Ints across = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    const __m512i quarters = load_quarters(rows[0], rows[1], rows[2], rows[3]);
    vectors[0] = transpose_bytes(_mm512_permutexvar_epi32(__m512i(across), quarters));
  }

  static ABELE_INLINE Ints round(Floats floats) { return Ints(_mm512_cvtps_epi32(floats)); }

  static ABELE_INLINE Bits pack_bytes(Ints a, Ints b, Ints c, Ints d) {
    return transpose_bytes(_mm512_packs_epi16(_mm512_packs_epi32(__m512i(a), __m512i(b)),
                                              _mm512_packs_epi32(__m512i(c), __m512i(d))));
  }

  static ABELE_INLINE Sums add_products(Sums sums, Bits codes, Bits x) {
    return Sums(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(x)));
  }

  static ABELE_INLINE Ints widen(Sums sums) { return Ints(sums); }

  static ABELE_INLINE Ints add_word_products(Ints sums, Bits a, Bits b) {
    return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
  }

  // The instruction takes one side as unsigned, so 128 is added to that side and its share taken off.
  static ABELE_INLINE Ints signed_products(Bits a, Bits b) {
    const Bits offset = Bits{} + 0x80808080;
    return widen(add_products(-add_products(Sums{}, offset, b), a ^ offset, b));
  }

 private:
  static ABELE_INLINE __m512i load_quarters(const char* a, const char* b, const char* c, const char* d) {
    const __m512i half = _mm512_inserti32x4(_mm512_castsi128_si512(load<__m128i>(a)), load<__m128i>(b), 1);
    return _mm512_inserti32x4(_mm512_inserti32x4(half, load<__m128i>(c), 2), load<__m128i>(d), 3);
  }

  // Each quarter is a matrix of 4 by 4 bytes.
  static ABELE_INLINE Bits transpose_bytes(__m512i bytes) {
    return Bits(_mm512_shuffle_epi8(bytes, __m512i((lane_numbers<Avx512>() & 3) * 0x01010101 + 0x0C080400)));
  }
};

}  // namespace
}  // namespace abele
