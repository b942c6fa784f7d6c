// Choosing the routine for attention, and sharing it between threads.

#include "attention/attend.h"

#include <algorithm>
#include <cmath>

#include "scratch.h"

namespace abele::attention {
namespace {

// Joins one query's `count` partial results, which lie `stride` apart.
void merge(const Partial* partials, int64_t count, int64_t stride, int64_t depth, float* output) {
  float peak = partials->peak, total = 0;
  for (int64_t i = 1; i < count; ++i) peak = std::max(peak, partials[i * stride].peak);
  std::fill_n(output, depth, 0.0f);
  for (int64_t i = 0; i < count; ++i) {
    const Partial& partial = partials[i * stride];
    const float weight = std::exp2(partial.peak - peak);
    total += weight * partial.total;
    for (int64_t d = 0; d < depth; ++d) output[d] += weight * partial.weighted[d];
  }
  for (int64_t d = 0; d < depth; ++d) output[d] /= total;
}

void attend_by_stream(const Problem& problem, int64_t token, const Routines& routines,
                      const Workers& workers) {
  const int64_t visible = problem.start + token + 1, group = problem.group;
  const Split positions(visible, routines.lanes, divide_up(visible, kStreamedPositions));
  const int64_t parts = positions.count();
  const Scratch scratch(problem.cache_heads * parts * group * sizeof(Partial));
  Partial* partials = scratch.as<Partial>();
  workers.for_each(problem.cache_heads * parts, [&](int64_t task) {
    routines.streamed(problem, token, task / parts, positions[task % parts], partials + task * group);
  });

  const int64_t heads = problem.cache_heads * group;
  for (int64_t head = 0; head < heads; ++head) {
    merge(partials + head / group * parts * group + head % group, parts, group, problem.depth,
          problem.output + (token * heads + head) * problem.depth);
  }
}

void attend_by_tiles(const Problem& problem, const Routines& routines, const Workers& workers) {
  const int64_t queries = problem.tokens * problem.group, size = kTileVectors * routines.lanes;
  const int64_t tiles = divide_up(queries, size);
  workers.for_each(problem.cache_heads * tiles, [&](int64_t task) {
    // Later tokens see more positions, and short tasks are better left for the end.
    const int64_t first = (tiles - 1 - task % tiles) * size;
    routines.tiled(problem, task / tiles, {first, smaller(first + size, queries)});
  });
}

}  // namespace

void attend(const Problem& problem, Isa isa, const Workers& workers) {
  const Routines& routines = routines_of<Routines>(isa);
  const bool few_queries = problem.tokens == 1 || problem.tokens * problem.group < routines.lanes;
  if (few_queries && problem.depth % routines.lanes == 0) {
    for (int64_t token = 0; token < problem.tokens; ++token)
      attend_by_stream(problem, token, routines, workers);
  } else {
    attend_by_tiles(problem, routines, workers);
  }
}

}  // namespace abele::attention
