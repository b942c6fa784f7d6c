#include "dense/blocked.h"
#include "dense/streamed.h"
#include "simd/target.h"

namespace abele {

using namespace dense;

template <>
const Routines& compiled_routines<Routines, Target::kIsa>() {
  using B = Blocked<Target>;
  static constexpr Routines routines = {B::kRows, B::kColumns, B::kPanelFloats,      B::kBlockFloats,
                                        B::pack,  B::run,      Streamed<Target>::run};
  return routines;
}

}  // namespace abele
