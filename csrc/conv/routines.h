// The routines of one instruction set that convolution is made of. Plain data only: files built for every
// instruction set include this one.
#pragma once

#include "sizes.h"

namespace abele::conv {

// `count` consecutive floats of working memory, and where the first of them lies in a tensor.
struct Segment {
  int64_t tensor;
  int64_t staged;
  int64_t count;
};

// The same segments of several channels. Distances are in elements.
struct Copy {
  const Segment* segments;
  int64_t segment_count;
  int64_t stride;  // Between the elements of a segment, in the tensor.
  int64_t channels;
  int64_t tensor_pitch;
  int64_t staged_pitch;
  bool half_precision;  // Whether the tensor is float16 rather than float32.
};

// One term of a sum: where its factors lie.
struct Step {
  int32_t weight;
  int32_t data;
};

// sums[row][p] = the sum over the steps of weights[row][step.weight] * data[step.data + p].
struct Correlation {
  const float* weights;
  int64_t weight_pitch;
  int64_t rows;
  const float* data;
  int64_t vectors;  // Of positions p.
  const Step* steps;
  int64_t step_count;
  float* sums;
  int64_t sum_pitch;
  bool add;  // Whether to add to the sums rather than replace them.
};

// A stencil has at least this many rows, and an odd height from 3 to kTallestStencil.
constexpr int kStencilRows = 7, kTallestStencil = 7;

// The Correlation of a single channel, whose positions are rows that lie `pitch` apart. Each step stands for
// `height` taps, which read successive rows with weights that lie `weight_step` apart.
struct Stencil {
  const float* weights;
  int64_t weight_step;
  int64_t height;
  const float* data;
  int64_t rows;
  int64_t width;
  int64_t pitch;
  const Step* steps;
  int64_t step_count;
  float* sums;  // With room for a whole vector at the last position.
};

// Columns are worked on four at a time, so `offsets` and each row of `sums` must have room for whole fours.
constexpr int64_t kColumnGroup = 4;

// sums[row][column] = the sum over p of gradients[row][p] * data[offsets[column] + p].
struct Dots {
  const float* gradients;
  int64_t gradient_pitch;
  int64_t rows;
  const float* data;
  int64_t vectors;  // Of positions p.
  const int64_t* offsets;
  int64_t columns;
  float* sums;
  int64_t sum_pitch;
  bool add;
};

// One of Winograd's transforms, of 4 lines of positions or, if it is tall, of 16. It may work in place.
struct Transform {
  const float* source;
  const int64_t* offsets;  // Of its lines.
  int64_t vectors;
  bool is_tall;
  float* target;
  int64_t target_pitch;
};

struct Routines {
  int lanes;
  void (*stage)(const Copy&, const char* tensor, float* staged);
  void (*unstage)(const Copy&, const float* staged, char* tensor);
  void (*correlate)(const Correlation&);
  void (*stencil)(const Stencil&);
  void (*dots)(const Dots&);
  void (*transform_data)(const Transform&);
  // Gives 2 lines or 4, and whether they are finite.
  bool (*transform_sums)(const Transform&);
  // Takes no lines, but each position's 3 or 9 taps in turn, and one float more. False if a tap is zero.
  bool (*transform_weights)(const Transform&);
};

}  // namespace abele::conv
