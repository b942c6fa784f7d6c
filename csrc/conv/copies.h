// Copying segments between a tensor and float32 working memory.
#pragma once

#include "conv/elements.h"
#include "conv/routines.h"

namespace abele::conv {
namespace {

constexpr int64_t kNearBytes = 1024;

// Covers at least kWidth elements by pieces of that many, of which the last may overlap the one before.
template <int kWidth, class Piece>
ABELE_INLINE void in_pieces(int64_t count, const Piece& piece) {
  for (int64_t i = 0; i < count - kWidth; i += kWidth) piece(i);
  piece(count - kWidth);
}

template <class From, class To>
ABELE_INLINE void copy_few(const From* source, int64_t source_stride, To* target, int64_t target_stride,
                           int64_t count) {
  copy_one(source, target);
  if (count > 1) copy_one(source + source_stride, target + target_stride);
  if (count > 2) copy_one(source + 2 * source_stride, target + 2 * target_stride);
}

template <class From, class To>
ABELE_INLINE void copy_consecutive(const From* source, To* target, int64_t count) {
  if (count >= 8) {
    in_pieces<8>(count, [&](int64_t i) { copy_eight(source + i, target + i); });
  } else if (count >= 4) {
    write_four(target, read_four(source));
    write_four(target + count - 4, read_four(source + count - 4));
  } else {
    copy_few(source, 1, target, 1, count);
  }
}

// Calls `body(tensor, staged, count)` for each segment of each channel.
template <class Element, class Float, class Body>
ABELE_INLINE void for_each_segment(const Copy copy, Element* tensor, Float* staged, const Body& body) {
  const Segment* const end = copy.segments + copy.segment_count;
  // A tile has a short piece of each channel, which the processor would not fetch in time by itself.
  const int64_t ahead = copy.tensor_pitch * sizeof(Element), element_step = copy.stride * sizeof(Element);
  for (int64_t channel = 0; channel < copy.channels; ++channel) {
    for (const Segment* segment = copy.segments; segment != end; ++segment) {
      Element* const start = tensor + channel * copy.tensor_pitch + segment->tensor;
      if (ahead > kNearBytes && element_step <= kCacheLine) {
        for (int64_t byte = 0; byte < segment->count * element_step; byte += kCacheLine)
          prefetch(start, ahead + byte);
      }
      body(start, staged + channel * copy.staged_pitch + segment->staged, segment->count);
    }
  }
}

template <class Element>
void stage_from(const Copy& copy, const Element* tensor, float* staged) {
  const int64_t stride = copy.stride;
  if (stride == 1) {
    return for_each_segment(copy, tensor, staged, [](const Element* source, float* target, int64_t count) {
      copy_consecutive(source, target, count);
    });
  }
  for_each_segment(copy, tensor, staged, [stride](const Element* source, float* target, int64_t count) {
    if (count < 4) {
      copy_few(source, stride, target, 1, count);
    } else if (stride == 2 && count >= 8) {
      in_pieces<8>(count, [&](int64_t i) { copy_alternate_eight(source + 2 * i, target + i); });
    } else if (stride == 2) {
      in_pieces<4>(count, [&](int64_t i) { copy_alternate_four(source + 2 * i, target + i); });
    } else {
      in_pieces<4>(count,
                   [&](int64_t i) { write_four(target + i, read_spaced(source + i * stride, stride)); });
    }
  });
}

template <class Element>
void unstage_to(const Copy& copy, const float* staged, Element* tensor) {
  const int64_t stride = copy.stride;
  if (stride == 1) {
    return for_each_segment(copy, tensor, staged, [](Element* target, const float* source, int64_t count) {
      copy_consecutive(source, target, count);
    });
  }
  for_each_segment(copy, tensor, staged, [stride](Element* target, const float* source, int64_t count) {
    if (count < 4) return copy_few(source, 1, target, stride, count);
    in_pieces<4>(count, [&](int64_t i) { write_spaced(target + i * stride, stride, read_four(source + i)); });
  });
}

void stage(const Copy& copy, const char* tensor, float* staged) {
  if (copy.half_precision) return stage_from(copy, reinterpret_cast<const Half*>(tensor), staged);
  stage_from(copy, reinterpret_cast<const float*>(tensor), staged);
}

void unstage(const Copy& copy, const float* staged, char* tensor) {
  if (copy.half_precision) return unstage_to(copy, staged, reinterpret_cast<Half*>(tensor));
  unstage_to(copy, staged, reinterpret_cast<float*>(tensor));
}

}  // namespace
}  // namespace abele::conv
