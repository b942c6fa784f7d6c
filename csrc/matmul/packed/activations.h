// Rounding a chunk of activations to bytes.
//
// Without a dot-product instruction, two of every four columns are summed in 16 bits. The sums may wrap on
// the way, so long as the total fits. It always does for small levels. For larger ones, a run that could
// overflow with the worst weights gets a coarser step, which few real runs need. That saves widening the sums
// several times in each run, which would cost a quarter of the speed.
#pragma once

#include <type_traits>

#include "matmul/packed/codes.h"
#include "matmul/packed/rows.h"
#include "matmul/rounded/rounding.h"

namespace abele::matmul::packed {
namespace {

// The least magnitude that 127 steps must reach, for each lane's run.
template <class V>
ABELE_INLINE typename V::Floats least_reach(const typename V::Floats* values, int length,
                                            const Levels& levels) {
  using Floats = typename V::Floats;
  const float below = larger(levels.below, 0), above = larger(levels.above, 0),
              farthest = larger(below, above);
  if (sizeof(typename V::Sums{}[0]) == 4 || levels.are_signed || length / 2 * farthest * 127 <= INT16_MAX)
    return Floats{};
  // Rounding adds up to half a step to each value, and this arithmetic a little more.
  const Floats share = V::broadcast(127 / (32700 - length / 4 * farthest));
  const auto magnitude = [](Floats x) { return Floats(typename V::Bits(x) & 0x7FFFFFFF); };
  Floats sums[2] = {}, magnitudes[2] = {};
  for (int quad = 0; quad < length; quad += 4) {
    for_grid<2, 2>([&](int half, int i) {
      sums[half] = V::multiply_add(values[quad + 2 * half + i], share, sums[half]);
      magnitudes[half] = V::multiply_add(magnitude(values[quad + 2 * half + i]), share, magnitudes[half]);
    });
  }
  const auto worst = [&](int half) {
    return (above + below) / 2 * magnitudes[half] + magnitude((above - below) / 2 * sums[half]);
  };
  return larger(worst(0), worst(1));
}

template <class V>
void round_chunk(const float* x, int64_t runs, int run_columns, const Levels& levels, int terms,
                 RoundedChunk* chunks) {
  using Bits = typename V::Bits;
  using Sums = typename V::Sums;
  for (int64_t run = 0; run < runs; run += V::kLanes) {
    typename V::Floats values[kStepColumns];
    rounded::load_runs<V>(x + run * run_columns, run_columns, V::kLanes, run_columns, values);
    for (int term = 0; term < terms; ++term) {
      RoundedChunk& chunk = chunks[term];
      const rounded::Rounder<V> rounder(values, run_columns, 127,
                                        least_reach<V>(values, run_columns, levels));
      Sums sums = {};
      for (int quad = 0; quad < run_columns / 4; ++quad) {
        const Bits word = rounder.word(quad);
        store(&chunk.quads[quad][run], word);
        sums = V::add_products(sums, Bits{} + kEveryByte, word);
      }
      const Sums zero = Sums{} + static_cast<std::decay_t<decltype(sums[0])>>(levels.zero);
      store(&chunk.steps[run], rounder.step());
      store(&chunk.corrections[run],
            levels.are_signed ? Bits(V::widen(sums) * -levels.zero) : Bits(-sums * zero));
      store(&chunk.sums[run], to_floats<V>(V::widen(sums)) * rounder.step());
      for (int i = 0; term + 1 < terms && i < run_columns; ++i) values[i] = rounder.remainder(i);
    }
  }
}

}  // namespace
}  // namespace abele::matmul::packed
