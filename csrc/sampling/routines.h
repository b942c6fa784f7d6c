// The passes over a row of logits that one instruction set provides. Plain data only: files built for every
// instruction set include this one.
#pragma once

#include "sizes.h"

namespace abele::sampling {

// Rows are padded to a multiple of this with logits of minus infinity.
constexpr int64_t kPadding = 16;

struct Row {
  const float* logits;
  float* weights;
  int64_t size;
};

// Chooses the noise of every token for one draw.
struct Key {
  uint32_t first, second;
};

// A bijection in which each bit depends on every other, for an integer or a vector of them.
template <class Bits>
static inline Bits mixed(Bits x) {
  x = (x ^ (x >> 16)) * 0x7FEB352Du;
  x = (x ^ (x >> 15)) * 0x846CA68Bu;
  return x ^ (x >> 16);
}

struct Routines {
  // The largest logit, or NaN if any is.
  float (*peak)(const Row&);

  // The first token with this logit, which must be there.
  int32_t (*find)(const Row&, float logit);

  // Sets each weight to 2^((logit - peak) * factor).
  void (*weigh)(const Row&, float peak, float factor);

  // The total weight of the tokens whose logits are above `floor`.
  float (*mass)(const Row&, float floor);

  // Among those tokens, the one whose exponential noise is the least for its weight. `likeliest` is one.
  int32_t (*race)(const Row&, float floor, Key, int32_t likeliest);
};

}  // namespace abele::sampling
