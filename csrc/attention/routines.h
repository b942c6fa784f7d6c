// Causal attention over one layer of a paged KV cache, and the routines of one instruction set that compute
// parts of it. Plain data only: files built for every instruction set include this one.
#pragma once

#include "sizes.h"

namespace abele::attention {

constexpr int64_t kMaxDepth = 256;

enum class EntryType { kFloat32, kFloat16, kInt8 };

enum Part { kKeys, kValues };

// One layer of a cache. A cache without pages is one long page.
struct Cache {
  char* entries[2];  // For each Part, (pages, layers, heads, page_size, depth).
  EntryType types[2];
  float* scales;  // (pages, layers, heads, 2, page_size): what each row is multiplied by. May be null.
  int64_t layer, layers, heads, page_size, depth;
};

// A score is soft_cap * tanh(scale * q.k / soft_cap) - slope * distance.
struct Scoring {
  float scale;
  float soft_cap;       // 0 for none.
  const float* slopes;  // One for each head of the queries, or null.
  int64_t window;       // How many positions a token sees, with its own.
  bool may_round;       // Whether products may be of 16-bit integers.
};

// Consecutive tokens of one sequence. Each head of the cache serves `group` consecutive heads of queries.
struct Problem {
  Cache cache;
  Scoring scoring;
  const int32_t* pages;  // The sequence's row of the page table.
  const float* queries;  // (tokens, cache.heads * group, depth)
  float* output;         // Like the queries.
  int64_t group;
  int64_t tokens;
  int64_t start;  // The position of the first token.
};

static constexpr Range visible_to(const Problem& problem, int64_t token) {
  const int64_t end = problem.start + token + 1;
  return {end - smaller(end, problem.scoring.window), end};
}

// Where one of the tokens * group queries that a head of the cache serves is, and its output.
static constexpr int64_t offset_of(const Problem& problem, int64_t head, int64_t query) {
  const int64_t group = problem.group;
  return ((query / group * problem.cache.heads + head) * group + query % group) * problem.cache.depth;
}

// The keys or values of one head, from some position to the end of its page.
struct Rows {
  char* entries;
  float* scales;
  int64_t count;
};

static constexpr int64_t size_of(EntryType type) {
  return type == EntryType::kFloat32 ? 4 : type == EntryType::kFloat16 ? 2 : 1;
}

static inline Rows rows_at(const Cache& cache, const int32_t* pages, Part part, int64_t head,
                           int64_t position) {
  const int64_t size = cache.page_size, offset = position % size;
  const int64_t block = (pages[position / size] * cache.layers + cache.layer) * cache.heads + head;
  return {cache.entries[part] + (block * size + offset) * cache.depth * size_of(cache.types[part]),
          cache.scales ? cache.scales + (2 * block + part) * size + offset : nullptr, size - offset};
}

// One query's attention to some positions. They weigh 2^(score - peak), and the weights add up to `total`.
struct alignas(kCacheLine) Partial {
  float weighted[kMaxDepth];
  float peak;
  float total;
};

// The most that one call of `streamed` takes.
constexpr int64_t kStreamedPositions = 256;
constexpr int kTileVectors = 3;
constexpr int kMostWordQueries = 96;

// The gradients of one head of queries, over a whole sequence. An array "by depth" is (depth, pitch).
struct Backward {
  int64_t tokens, depth;
  int64_t query_pitch, key_pitch, pitch;  // The first two are from one token to the next.
  Scoring scoring;                        // With this head's slope first.
  const float *queries, *dy, *keys, *keys_by_depth, *values_by_depth;
  float* dqueries;
  float *dkeys, *dvalues;  // By depth. They are added to.
  float* working;          // (kGradientWorkingRows, pitch)
};

// The depth and the pitch are multiples of kGradientAlignment.
constexpr int64_t kGradientAlignment = 16, kGradientQueries = 32,
                  kGradientWorkingRows = 2 * kGradientQueries + 1;

struct Routines {
  int lanes;

  // For few tokens, and a depth of whole vectors. `partials` has a place for each of the tokens * group
  // queries that one head of the cache serves. It writes those of `tokens`, which all see these positions.
  void (*streamed)(const Problem&, Range tokens, int64_t head, Range positions, Partial* partials);

  // For any problem. Writes the output of at most kTileVectors * lanes of the tokens * group queries that
  // one head of the cache serves.
  void (*tiled)(const Problem&, int64_t head, Range queries);

  // The same in 16-bit integers, for at most kMostWordQueries and a depth of whole pairs of vectors. Null
  // where it would be no faster.
  void (*tiled_words)(const Problem&, int64_t head, Range queries);

  void (*gradient)(const Backward&);
};

}  // namespace abele::attention
