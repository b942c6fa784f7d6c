#include "attention/streamed.h"
#include "attention/tiled.h"
#include "simd/target.h"

namespace abele {

using namespace attention;

template <>
const Routines& compiled_routines<Routines, Target::kIsa>() {
  static constexpr Routines routines = {Target::kLanes, Streamed<Target>::run, Tiled<Target>::run};
  return routines;
}

}  // namespace abele
