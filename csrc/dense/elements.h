// Reading the stored rows of a matrix as floats.
#pragma once

#include "dense/routines.h"
#include "simd/vector.h"

namespace abele::dense {
namespace {

enum class Bfloat16 : uint16_t {};

ABELE_INLINE int64_t byte_offset(const Matrix& matrix, int64_t stored_row, int64_t first) {
  return (stored_row * matrix.stride + first) * element_bytes(matrix);
}

template <class V>
ABELE_INLINE typename V::Floats read(const float* source) {
  return load<typename V::Floats>(source);
}

template <class V>
ABELE_INLINE typename V::Floats read(const uint16_t* source) {
  return V::load_halves(source);
}

template <class V>
ABELE_INLINE typename V::Floats read(const Bfloat16* source) {
  return V::load_bfloat16s(reinterpret_cast<const uint16_t*>(source));
}

// Fewer elements than a vector holds, and then zeros.
template <class V, class Element>
__attribute__((noinline)) typename V::Floats read_edge(const Element* source, int64_t count) {
  Element padded[V::kLanes] = {};
  if (count > 0) __builtin_memcpy(padded, source, count * sizeof(Element));
  return read<V>(padded);
}

// Calls `body` with the matrix's data, as a pointer to its own type.
template <class Body>
ABELE_INLINE void with_elements(const Matrix& matrix, const Body& body) {
  if (matrix.element == Element::kBfloat16) {
    body(reinterpret_cast<const Bfloat16*>(matrix.data));
  } else if (matrix.element == Element::kFloat16) {
    body(reinterpret_cast<const uint16_t*>(matrix.data));
  } else {
    body(reinterpret_cast<const float*>(matrix.data));
  }
}

// Copies part of a stored row, and zeros up to the end of a vector.
template <class V>
ABELE_INLINE void copy_run(const Matrix& matrix, int64_t stored_row, Range run, float* target) {
  with_elements(matrix, [&](auto data) {
    const auto source = data + stored_row * matrix.stride + run.begin;
    const int64_t count = run.end - run.begin;
    int64_t i = 0;
    for (; i + V::kLanes <= count; i += V::kLanes) store(target + i, read<V>(source + i));
    if (i < count) store(target + i, read_edge<V>(source + i, count - i));
  });
}

}  // namespace
}  // namespace abele::dense
