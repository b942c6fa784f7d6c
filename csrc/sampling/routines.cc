#include "sampling/routines.h"

#include "attention/softmax.h"
#include "simd/target.h"

namespace abele {
namespace sampling {
namespace {

template <class V>
struct Passes {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  static_assert(kPadding % V::kLanes == 0);

  static ABELE_INLINE bool any(typename V::Ints mask) {
    return sum_lanes<V>(mask ? V::broadcast(1) : Floats{}) != 0;
  }

  static float peak(const Row& row) {
    Floats peaks = V::broadcast(attention::kHidden);
    typename V::Ints is_nan = {};
    for (int64_t i = 0; i < row.size; i += V::kLanes) {
      const Floats logits = load<Floats>(row.logits + i);
      peaks = larger(logits, peaks);
      is_nan |= logits != logits;
    }
    float largest = peaks[0];
    for (int lane = 1; lane < V::kLanes; ++lane) largest = larger<float>(peaks[lane], largest);
    return any(is_nan) ? __builtin_nanf("") : largest;
  }

  static int32_t find(const Row& row, float logit) {
    int32_t token = 0;
    while (!any(load<Floats>(row.logits + token) == logit)) token += V::kLanes;
    while (row.logits[token] != logit) ++token;
    return token;
  }

  static void weigh(const Row& row, float peak, float factor) {
    for (int64_t i = 0; i < row.size; i += V::kLanes)
      store(row.weights + i, attention::power_of_two<V>((load<Floats>(row.logits + i) - peak) * factor));
  }

  static float mass(const Row& row, float floor) {
    Floats sums = {};
    for (int64_t i = 0; i < row.size; i += V::kLanes)
      sums += load<Floats>(row.logits + i) > floor ? load<Floats>(row.weights + i) : Floats{};
    return sum_lanes<V>(sums);
  }

  static ABELE_INLINE Floats uniforms(Key key, int32_t first) {
    const Bits bits = mixed(mixed(Bits(lane_numbers<V>() + first) ^ key.first) + key.second);
    return (to_floats<V>(bits >> 1) + 0.5f) * 0x1.fffffep-32f;  // Short of 1, after rounding.
  }

  static int32_t race(const Row& row, float floor, Key key, int32_t winner) {
    float least = -__builtin_log1pf(-uniforms(key, winner)[0]) / row.weights[winner];
    for (int32_t i = 0; i < row.size; i += V::kLanes) {
      // The noise -log(1 - u) is at least u, so few tokens need the logarithm.
      const Floats u = uniforms(key, i), weights = load<Floats>(row.weights + i);
      const typename V::Ints may_win = (u < least * weights) & (load<Floats>(row.logits + i) > floor);
      if (!any(may_win)) continue;
      for (int lane = 0; lane < V::kLanes; ++lane) {
        const float time = may_win[lane] ? -__builtin_log1pf(-u[lane]) / weights[lane] : least;
        if (time < least) least = time, winner = i + lane;
      }
    }
    return winner;
  }
};

}  // namespace
}  // namespace sampling

template <>
const sampling::Routines& compiled_routines<sampling::Routines, Target::kIsa>() {
  using Own = sampling::Passes<Target>;
  static constexpr sampling::Routines routines = {Own::peak, Own::find, Own::weigh, Own::mass, Own::race};
  return routines;
}

}  // namespace abele
