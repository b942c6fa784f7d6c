#include "matmul/rounded/blocked.h"
#include "matmul/rounded/dot.h"
#include "matmul/rounded/streamed.h"
#include "matmul/rounded/untransposed.h"
#include "simd/target.h"

namespace abele {

using namespace matmul::rounded;

template <>
const Routines& compiled_routines<Routines, Target::kIsa>() {
  static constexpr Routines routines = {
      Target::kLanes,       Dot<Target>::rounded_bytes,     Dot<Target>::round,
      Dot<Target>::run,     Blocked<Target>::rounded_bytes, Blocked<Target>::round,
      Blocked<Target>::run, Streamed<Target>::run,          Untransposed<Target>::run};
  return routines;
}

}  // namespace abele
