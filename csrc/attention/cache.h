// Reading the cache, whose entries are float, int8_t or, for float16, uint16_t.
#pragma once

#include "attention/routines.h"
#include "simd/vector.h"

namespace abele::attention {
namespace {

// Calls `body` with a value of the type that entries have.
template <class Body>
ABELE_INLINE void with_entry(EntryType type, const Body& body) {
  if (type == EntryType::kFloat32) return body(float());
  if (type == EntryType::kFloat16) return body(uint16_t());
  body(int8_t());
}

// Calls `body(rows, how many positions came before them)` for each page that `positions` reach into.
template <class Body>
ABELE_INLINE void for_each_page(const Problem& problem, Part part, int64_t head, Range positions,
                                const Body& body) {
  for (int64_t position = positions.begin; position < positions.end;) {
    Rows rows = rows_at(problem.cache, problem.pages, part, head, position);
    rows.count = smaller(rows.count, positions.end - position);
    body(rows, position - positions.begin);
    position += rows.count;
  }
}

template <class V>
ABELE_INLINE typename V::Floats load_entries(const float* source) {
  return load<typename V::Floats>(source);
}

template <class V>
ABELE_INLINE typename V::Floats load_entries(const uint16_t* source) {
  return V::load_halves(source);
}

template <class V>
ABELE_INLINE typename V::Floats load_entries(const int8_t* source) {
  return V::load_bytes(source);
}

}  // namespace
}  // namespace abele::attention
