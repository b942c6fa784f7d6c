// What the kernels need from vectors, beyond the operators that GCC and Clang give them.
//
// Kernels are templates over a type V, one for each instruction set, which has:
//
//   kIsa                         which one it is
//   kLanes, kRegisters           32-bit lanes in a vector, and vector registers
//   Floats, Ints, Bits           vectors of float, int32_t and uint32_t
//   broadcast(value)             `value` in every lane
//   multiply_add(a, b, c)        a * b + c
//   load_first(source, count)    `count` lanes of Bits, then zeros; reads nothing past them
//   load_halves(source)          kLanes float16 values, widened
//   load_bfloat16s(source)       the same for bfloat16
//   load_repeated(source)        16 bytes, in every 16 bytes of Bits
//   look_up(table, indices)      for each byte, which is below 16, that byte of a repeated table
//   keep(bits)                   the same bits, but the compiler cannot regroup the sum that made them
//   load_codes(source)           kLanes consecutive 4-bit codes, as floats
//   pick(table, index)           table[index] in each lane, for indices below max(4, kLanes / 2);
//                                may read kLanes entries
//   load_bytes(source)           kLanes int8 values, as floats
//   load_columns(source, stride, columns)
//                                transposes 16 bytes of kLanes rows, `stride` bytes apart: lane r of
//                                columns[c] is the c-th 32 bits of row r
//   interleave(rows, vectors)    16 bytes of four rows, as 16 lanes that each hold one byte of every row;
//                                the order of the lanes is the instruction set's choice
//   round(floats)                the nearest Ints, ties to even
//   pack_bytes(a, b, c, d)       four values within +-127 as the bytes of each lane
//   Sums                         sums of products of bytes, which wrap: 32 bits a lane, or two of 16
//   add_products(sums, codes, x) adds the four products in each lane, of unsigned by signed bytes.
//                                Only AVX-512 takes unsigned bytes above 127
//   widen(sums)                  each lane's total
//   signed_products(a, b)        each lane's sum of four products of signed bytes, with b within +-127
//   add_word_products(sums, a, b)
//                                adds the two products in each lane, of signed 16-bit words. Only x86 has it
//
// Code that is compiled with instruction-set flags must have internal linkage, and must call no inline
// function of the standard library. Otherwise the linker may keep, say, the AVX-512 copy of
// `std::min` for every caller. Hence the unnamed namespaces in these headers, and `smaller`.
#pragma once

#include <cstdint>

#include "isa.h"
#include "sizes.h"

#define ABELE_INLINE inline __attribute__((always_inline))
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define ABELE_UNROLL _Pragma("GCC unroll 16")

namespace abele {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "The kernels read two 16-bit words as one lane.");

template <class T>
ABELE_INLINE T load(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
ABELE_INLINE void store(void* target, T value) {
  __builtin_memcpy(target, &value, sizeof value);
}

constexpr int kFirstLevel = 3, kSecondLevel = 2;

// The address may lie outside the array, which is why it is not computed as a pointer.
template <int kCache = kFirstLevel>
ABELE_INLINE void prefetch(const void* base, int64_t byte_offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + byte_offset), 0,
                     kCache);
}

// For values below 2^31: only the signed conversion is a single instruction everywhere.
template <class V>
ABELE_INLINE typename V::Floats to_floats(typename V::Bits bits) {
  return __builtin_convertvector(load<typename V::Ints>(&bits), typename V::Floats);
}

template <class V>
ABELE_INLINE typename V::Floats to_floats(typename V::Ints ints) {
  return __builtin_convertvector(ints, typename V::Floats);
}

// 0, 1, 2, ...
template <class V>
ABELE_INLINE typename V::Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<typename V::Ints>(kNumbers);
}

template <class Vector>
ABELE_INLINE Vector larger(Vector a, Vector b) {
  return a > b ? a : b;
}

template <class V>
__attribute__((noinline)) void load_edge_columns(const void* source, int64_t stride, int64_t rows,
                                                 int64_t bytes, typename V::Bits* columns) {
  char padded[V::kLanes][16] = {};
  for (int64_t row = 0; row < smaller(rows, V::kLanes); ++row) {
    __builtin_memcpy(padded[row], static_cast<const char*>(source) + row * stride, smaller(bytes, 16));
  }
  V::load_columns(padded[0], sizeof padded[0], columns);
}

// `V::load_columns` where only so many rows and bytes may be read. The rest count as zeros.
template <class V>
ABELE_INLINE void load_columns(const void* source, int64_t stride, int64_t rows, int64_t bytes,
                               typename V::Bits* columns) {
  if (__builtin_expect(rows >= V::kLanes && bytes >= 16, 1)) {
    V::load_columns(static_cast<const char*>(source), stride, columns);
  } else {
    // Apart from `columns`, which could not otherwise stay in registers.
    typename V::Bits edge[4];
    load_edge_columns<V>(source, stride, rows, bytes, edge);
    ABELE_UNROLL
    for (int c = 0; c < 4; ++c) columns[c] = edge[c];
  }
}

__attribute__((noinline, cold, unused)) void write_edge(float* y, const float* sums, int64_t count,
                                                        bool add) {
  for (int64_t i = 0; i < count; ++i) y[i] = add ? y[i] + sums[i] : sums[i];
}

// Stores or adds the first `count` lanes.
template <class V>
ABELE_INLINE void write_first(float* y, typename V::Floats sum, int64_t count, bool add) {
  if (count >= V::kLanes) {
    store(y, add ? load<typename V::Floats>(y) + sum : sum);
  } else {
    float lanes[V::kLanes];
    store(lanes, sum);
    write_edge(y, lanes, count, add);
  }
}

template <class V>
ABELE_INLINE float sum_lanes(typename V::Floats vector) {
  typedef float Four __attribute__((vector_size(16)));
  Four quarters[V::kLanes / 4];
  store(quarters, vector);
  ABELE_UNROLL
  for (int i = 1; i < V::kLanes / 4; ++i) quarters[0] += quarters[i];
  return (quarters[0][0] + quarters[0][2]) + (quarters[0][1] + quarters[0][3]);
}

template <class V>
ABELE_INLINE int32_t largest_lane(typename V::Ints vector) {
  typedef int32_t Four __attribute__((vector_size(16)));
  Four quarters[V::kLanes / 4];
  store(quarters, vector);
  ABELE_UNROLL
  for (int i = 1; i < V::kLanes / 4; ++i) quarters[0] = larger(quarters[0], quarters[i]);
  return larger(larger(quarters[0][0], quarters[0][2]), larger(quarters[0][1], quarters[0][3]));
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Turns a count from 1 to kLimit into a compile-time one: calls `body(Constant<count>())`.
template <int kLimit, class Body>
ABELE_INLINE void with_constant(int64_t count, const Body& body) {
  if (count == kLimit) {
    body(Constant<kLimit>());
  } else if constexpr (kLimit > 1) {
    with_constant<kLimit - 1>(count, body);
  }
}

}  // namespace
}  // namespace abele
