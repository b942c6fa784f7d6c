// Choosing the routine for attention, and sharing it between threads.

#include "attention/attend.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "scratch.h"

namespace abele::attention {
namespace {

// A problem of few queries, split along its context.
struct Stream {
  const Problem& problem;
  Range parts;    // Of kStreamedPositions each, counted from position 0.
  int64_t first;  // Where its partial results begin. They are (cache.heads, parts, queries).

  int64_t part_count() const { return parts.end - parts.begin; }
  int64_t queries() const { return problem.tokens * problem.group; }

  int64_t index_of(int64_t head, int64_t part) const {
    return first + (head * part_count() + part - parts.begin) * queries();
  }
};

Range parts_of(Range positions) {
  return {positions.begin / kStreamedPositions, divide_up(positions.end, kStreamedPositions)};
}

// Joins one query's `count` partial results, which lie `stride` apart.
void merge(const Partial* partials, int64_t count, int64_t stride, int64_t depth, float* __restrict output) {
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

void merge(const Stream& stream, const Partial* partials) {
  const Problem& problem = stream.problem;
  for (int64_t query = 0; query < stream.queries(); ++query) {
    const Range parts = parts_of(visible_to(problem, query / problem.group));
    for (int64_t head = 0; head < problem.cache.heads; ++head) {
      merge(partials + stream.index_of(head, parts.begin) + query, parts.end - parts.begin, stream.queries(),
            problem.cache.depth, problem.output + offset_of(problem, head, query));
    }
  }
}

// Tokens that see the same positions of the part go together.
void attend_to_part(const Stream& stream, int64_t head, int64_t part, const Routines& routines,
                    Partial* partials) {
  const auto seen_by = [&](int64_t token) {
    const Range visible = visible_to(stream.problem, token);
    return std::pair(std::max(visible.begin, part * kStreamedPositions),
                     std::min(visible.end, (part + 1) * kStreamedPositions));
  };
  for (Range tokens = {0, 0}; tokens.end < stream.problem.tokens; tokens.begin = tokens.end) {
    const auto seen = seen_by(tokens.begin);
    while (tokens.end < stream.problem.tokens && seen_by(tokens.end) == seen) ++tokens.end;
    if (seen.first < seen.second) {
      routines.streamed(stream.problem, tokens, head, {seen.first, seen.second},
                        partials + stream.index_of(head, part));
    }
  }
}

void attend_by_streams(const std::vector<const Problem*>& problems, const Routines& routines,
                       const Workers& workers) {
  std::vector<Stream> streams;
  std::vector<int64_t> first_tasks;
  int64_t results = 0, tasks = 0;
  for (const Problem* problem : problems) {
    const Range seen = {visible_to(*problem, 0).begin, problem->start + problem->tokens};
    const Stream& stream = streams.emplace_back(Stream{*problem, parts_of(seen), results});
    first_tasks.push_back(tasks);
    tasks += problem->cache.heads * stream.part_count();
    results = stream.index_of(problem->cache.heads, stream.parts.begin);
  }
  const Scratch scratch(results * sizeof(Partial));
  workers.for_each(tasks, [&](int64_t task) {
    const auto first_task = std::upper_bound(first_tasks.begin(), first_tasks.end(), task) - 1;
    const Stream& stream = streams[first_task - first_tasks.begin()];
    const int64_t own = task - *first_task, parts = stream.part_count();
    attend_to_part(stream, own / parts, stream.parts.begin + own % parts, routines, scratch.as<Partial>());
  });
  for (const Stream& stream : streams) merge(stream, scratch.as<Partial>());
}

void attend_by_tiles(const Problem& problem, const Routines& routines, const Workers& workers) {
  const int64_t queries = problem.tokens * problem.group, heads = problem.cache.heads;
  const bool in_words =
      problem.scoring.may_round && routines.tiled_words && problem.cache.depth % (2 * routines.lanes) == 0;
  // Large tiles share the rounding of the keys and values, but every thread needs some.
  const Split tiles = in_words
                          ? Split(queries, 2 * routines.lanes,
                                  std::max(divide_up(queries, kMostWordQueries), workers.tasks() / heads))
                          : Split(queries, kTileVectors * routines.lanes, queries);
  workers.for_each(heads * tiles.count(), [&](int64_t task) {
    // Later tokens see more positions, and short tasks are better left for the end.
    const Range tile = tiles[tiles.count() - 1 - task % tiles.count()];
    (in_words ? routines.tiled_words : routines.tiled)(problem, task / tiles.count(), tile);
  });
}

}  // namespace

void attend(const std::vector<Problem>& problems, int64_t most_streamed, Isa isa, const Workers& workers) {
  const Routines& routines = routines_of<Routines>(isa);
  std::vector<const Problem*> streamed;
  for (const Problem& problem : problems) {
    if (problem.tokens <= most_streamed && problem.cache.depth % routines.lanes == 0) {
      streamed.push_back(&problem);
    } else {
      attend_by_tiles(problem, routines, workers);
    }
  }
  if (!streamed.empty()) attend_by_streams(streamed, routines, workers);
}

}  // namespace abele::attention
