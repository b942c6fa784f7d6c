#include "conv/copies.h"
#include "conv/correlation.h"
#include "conv/dots.h"
#include "conv/stencil.h"
#include "conv/winograd_transforms.h"
#include "simd/target.h"

namespace abele {

using namespace conv;

template <>
const Routines& compiled_routines<Routines, Target::kIsa>() {
  static constexpr Routines routines = {Target::kLanes,
                                        stage,
                                        unstage,
                                        Correlator<Target>::run,
                                        Stenciller<Target>::run,
                                        DotProducts<Target>::run,
                                        WinogradTransforms<Target>::of_data,
                                        WinogradTransforms<Target>::of_sums,
                                        WinogradTransforms<Target>::of_weights};
  return routines;
}

}  // namespace abele
