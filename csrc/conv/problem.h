// A convolution y = x * weight, and the three ways of computing one of these tensors from the other two.
#pragma once

#include <array>

#include "conv/routines.h"
#include "parallel.h"

namespace abele::conv {

// The images of the batch, then three spatial axes. Missing ones come first and have an extent of 1.
constexpr int kAxes = 4;
using Index = std::array<int64_t, kAxes>;

inline int64_t product(const Index& index) { return index[0] * index[1] * index[2] * index[3]; }

// The `number`-th index within `extents`, with the last axis running fastest.
inline Index unravel(int64_t number, const Index& extents) {
  Index index;
  for (int axis = kAxes; axis-- > 0; number /= extents[axis]) index[axis] = number % extents[axis];
  return index;
}

// The shape of x or y: (images, groups * channels, *spatial).
struct Activations {
  int64_t channels;  // In a group.
  Index extents;

  int64_t channel_pitch() const { return extents[1] * extents[2] * extents[3]; }
};

// Position o of y meets position o * stride + tap * dilation - before of x, which is zero outside its
// extents. The weight is (groups * y.channels, x.channels, *kernel). No extent is 0.
struct Problem {
  int64_t groups;
  Activations x, y;
  Index kernel, stride, dilation, before;
  bool half_precision;  // Whether all three tensors are float16 rather than float32.

  int64_t weight_count() const { return groups * y.channels * x.channels * product(kernel); }
};

// These throw std::bad_alloc if there is no working memory.
void convolve(const Problem&, const char* x, const char* weight, char* y, const Routines&, const Workers&);
// False, with anything in y, if the problem does not suit the method. Nor do weights with a zero, which must
// hide the data exactly, or results that are not finite, where it would turn an infinity into NaN.
bool convolve_by_winograd(const Problem&, const char* x, const char* weight, char* y, const Routines&,
                          const Workers&);
void data_gradient(const Problem&, const char* dy, const char* weight, char* dx, const Routines&,
                   const Workers&);
void weight_gradient(const Problem&, const char* x, const char* dy, char* dweight, const Routines&,
                     const Workers&);

}  // namespace abele::conv
