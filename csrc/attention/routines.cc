#include "attention/gradient.h"
#include "attention/streamed.h"
#include "attention/tiled.h"
#include "attention/tiled_words.h"
#include "simd/target.h"

namespace abele {

using namespace attention;

namespace {

template <class V>
constexpr decltype(Routines::tiled_words) tiled_words() {
  if constexpr (V::kIsa == Isa::kAvx2 || V::kIsa == Isa::kAvx512) return TiledWords<V>::run;
  return nullptr;
}

}  // namespace

template <>
const Routines& compiled_routines<Routines, Target::kIsa>() {
  static constexpr Routines routines = {Target::kLanes, Streamed<Target>::run, Tiled<Target>::run,
                                        tiled_words<Target>(), Gradient<Target>::run};
  return routines;
}

}  // namespace abele
