#include "matmul/float32/axpy.h"
#include "matmul/float32/blocked.h"
#include "matmul/float32/dot.h"
#include "matmul/float32/int8_dot.h"
#include "simd/target.h"

namespace abele {

using namespace matmul::float32;

template <>
const Routines& compiled_routines<Routines, Target::kIsa>() {
  static constexpr Routines routines = {Target::kLanes,    Dot<Target>::prepare, Dot<Target>::run,
                                        Axpy<Target>::run, Int8Dot<Target>::run, Blocked<Target>::run};
  return routines;
}

}  // namespace abele
