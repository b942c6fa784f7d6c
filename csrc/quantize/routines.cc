// Each lane is a row of the matrix, so the columns' dependence on each other costs no shuffles. Several
// candidates are tried at once, which hides the latency of that chain.
#include "quantize/routines.h"

#include "simd/target.h"

namespace abele {
namespace {

using namespace quantize;
using Floats = Target::Floats;
using Ints = Target::Ints;

struct Nearest {
  Floats level;
  Ints code;
};

// Levels that are one apart.
struct Steps {
  const Group& group;

  ABELE_INLINE Nearest operator()(Floats x) const {
    const Floats top = Target::broadcast(group.level_count - 1);
    const Floats steps = larger(x - group.levels[0], Floats{});
    const Ints code = Target::round(steps < top ? steps : top);
    return {to_floats<Target>(code) + group.levels[0], code};
  }
};

struct Table {
  const Group& group;
  const float* midpoints;

  ABELE_INLINE Nearest operator()(Floats x) const {
    Nearest found = {Target::broadcast(group.levels[0]), Ints{}};
    for (int64_t i = 1; i < group.level_count; ++i) {
      const Ints is_above = x > midpoints[i];
      found = {is_above ? Target::broadcast(group.levels[i]) : found.level, found.code - is_above};
    }
    return found;
  }
};

// Rounds the rows from `row` with kCount candidates, and adds what each costs to `costs`.
template <int kCount, bool kWrite, class Levels>
ABELE_INLINE void try_candidates(const Group& group, const Levels& nearest, int64_t row, const Floats* scales,
                                 const Floats* offsets, Floats* costs, float* work) {
  const auto values = reinterpret_cast<Floats(*)[kCount]>(work);
  Floats inverses[kCount];
  ABELE_UNROLL
  for (int c = 0; c < kCount; ++c) inverses[c] = scales[c] == 0 ? Floats{} : 1 / scales[c];
  for (int64_t j = 0; j < group.columns; ++j) {
    const int64_t at = j * group.rows + row;
    Floats wanted[kCount];
    ABELE_UNROLL
    for (int c = 0; c < kCount; ++c) wanted[c] = load<Floats>(group.targets + at);
    for (int64_t i = 0; i < j; ++i) {
      const Floats share = Target::broadcast(-group.feed[j * group.columns + i]);
      ABELE_UNROLL
      for (int c = 0; c < kCount; ++c) wanted[c] = Target::multiply_add(share, values[i][c], wanted[c]);
    }
    ABELE_UNROLL
    for (int c = 0; c < kCount; ++c) {
      const Nearest found = nearest((wanted[c] - offsets[c]) * inverses[c]);
      values[j][c] = Target::multiply_add(found.level, scales[c], offsets[c]);
      const Floats miss = wanted[c] - values[j][c];
      costs[c] = Target::multiply_add(miss * group.costs[j], miss, costs[c]);
      if constexpr (kWrite) {
        store(group.codes + at, found.code);
        store(group.values + at, values[j][c]);
      }
    }
  }
}

template <class Levels>
void round_rows(const Group& group, const Levels& nearest, float* work) {
  for (int64_t row = 0; row < group.rows; row += Target::kLanes) {
    Floats least = Target::broadcast(__builtin_inff());
    Floats scale = load<Floats>(group.scales + row), offset = load<Floats>(group.offsets + row);
    Ints choice = {};
    for (int64_t first = 0; first < group.candidates; first += kAtOnce) {
      Floats scales[kAtOnce], offsets[kAtOnce], costs[kAtOnce] = {};
      for (int c = 0; c < kAtOnce; ++c) {
        const int64_t at = smaller(first + c, group.candidates - 1) * group.rows + row;
        scales[c] = load<Floats>(group.scales + at);
        offsets[c] = load<Floats>(group.offsets + at);
      }
      try_candidates<kAtOnce, false>(group, nearest, row, scales, offsets, costs, work);
      for (int c = 0; c < kAtOnce && first + c < group.candidates; ++c) {
        const Ints is_better = costs[c] < least;
        least = is_better ? costs[c] : least;
        scale = is_better ? scales[c] : scale;
        offset = is_better ? offsets[c] : offset;
        choice = is_better ? Ints{} + static_cast<int32_t>(first + c) : choice;
      }
    }
    try_candidates<1, true>(group, nearest, row, &scale, &offset, &least, work);
    store(group.choices + row, choice);
  }
}

void round_group(const Group& group, float* work) {
  float midpoints[256];
  bool has_unit_steps = true;
  for (int64_t i = 1; i < group.level_count; ++i) {
    midpoints[i] = (group.levels[i - 1] + group.levels[i]) / 2;
    has_unit_steps &= group.levels[i] - group.levels[i - 1] == 1;
  }
  if (has_unit_steps) {
    round_rows(group, Steps{group}, work);
  } else {
    round_rows(group, Table{group, midpoints}, work);
  }
}

}  // namespace

template <>
const Routines& compiled_routines<Routines, Target::kIsa>() {
  static constexpr Routines routines = {round_group};
  return routines;
}

}  // namespace abele
