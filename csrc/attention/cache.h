// Reading the cache, whose entries are float or, for float16, uint16_t.
#pragma once

#include "attention/routines.h"
#include "simd/vector.h"

namespace abele::attention {
namespace {

template <class Entry>
ABELE_INLINE const Entry* cache_row(const Problem& problem, const char* cache, int64_t head,
                                    int64_t position) {
  return reinterpret_cast<const Entry*>(cache) + (head * problem.capacity + position) * problem.depth;
}

template <class V>
ABELE_INLINE typename V::Floats load_entries(const float* source) {
  return load<typename V::Floats>(source);
}

template <class V>
ABELE_INLINE typename V::Floats load_entries(const uint16_t* source) {
  return V::load_halves(source);
}

}  // namespace
}  // namespace abele::attention
