// Causal attention over one layer of a cache, and the routines of one instruction set that compute parts
// of it. Plain data only: files built for every instruction set include this one.
#pragma once

#include "sizes.h"

namespace abele::attention {

constexpr int64_t kMaxDepth = 256;

// Token t sees positions 0 to start + t. Each head of the cache serves `group` consecutive heads of queries.
struct Problem {
  const float* queries;  // (tokens, cache_heads * group, depth)
  const char* keys;      // (cache_heads, capacity, depth)
  const char* values;    // Like the keys.
  bool half_precision;   // Whether keys and values are float16 rather than float32.
  float* output;         // Like the queries.
  int64_t tokens;
  int64_t cache_heads;
  int64_t group;
  int64_t capacity;
  int64_t depth;
  int64_t start;
};

// One query's attention to some positions. They weigh 2^(score - peak), and the weights add up to `total`.
struct alignas(kCacheLine) Partial {
  float weighted[kMaxDepth];
  float peak;
  float total;
};

constexpr int64_t kStreamedPositions = 256;
constexpr int kTileVectors = 3;

struct Routines {
  int lanes;

  // For few tokens, and a depth of whole vectors. Writes a Partial for each query that one token has for
  // one head of the cache, over at most kStreamedPositions.
  void (*streamed)(const Problem&, int64_t token, int64_t head, Range positions, Partial* partials);

  // For any problem. Writes the output of at most kTileVectors * lanes of the tokens * group queries that
  // one head of the cache serves.
  void (*tiled)(const Problem&, int64_t head, Range queries);
};

}  // namespace abele::attention
