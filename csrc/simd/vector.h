// What the kernels need from vectors, beyond the operators that GCC and Clang give them.
//
// Kernels are templates over a type V, one for each instruction set, which has:
//
//   kLanes, kRegisters           32-bit lanes in a vector, and vector registers
//   Floats, Ints, Bits           vectors of float, int32_t and uint32_t
//   broadcast(value)             `value` in every lane
//   multiply_add(a, b, c)        a * b + c
//   load_first(source, count)    `count` lanes of Bits, then zeros; reads nothing past them
//   load_halves(source)          kLanes float16 values, widened
//   load_codes(source)           kLanes consecutive 4-bit codes, as floats
//   pick(table, index)           table[index] in each lane, for indices below max(4, kLanes / 2);
//                                may read kLanes entries
//
// Code that is compiled with instruction-set flags must have internal linkage, and must call no inline
// function of the standard library. Otherwise the linker may keep, say, the AVX-512 copy of
// `std::min` for every caller. Hence the unnamed namespaces in these headers, and `smaller`.
#pragma once

#include <cstdint>

#define ABELE_INLINE inline __attribute__((always_inline))
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define ABELE_UNROLL _Pragma("GCC unroll 16")

namespace abele {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "The kernels read two 16-bit words as one lane.");

constexpr int64_t kCacheLine = 64;

constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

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

// The address may lie outside the array, which is why it is not computed as a pointer.
ABELE_INLINE void prefetch(const void* base, int64_t byte_offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + byte_offset));
}

// For values below 2^31: only the signed conversion is a single instruction everywhere.
template <class V>
ABELE_INLINE typename V::Floats to_floats(typename V::Bits bits) {
  return __builtin_convertvector(load<typename V::Ints>(&bits), typename V::Floats);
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
