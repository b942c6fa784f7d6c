// Moving channels and rows of a problem's tensors to and from working memory.
#pragma once

#include <vector>

#include "conv/tiling.h"

namespace abele::conv {

class Transfer {
 public:
  Transfer(const Routines& routines, bool half_precision)
      : routines_(routines), half_precision_(half_precision) {}

  // These segments of some channels of `tensor`, which are `staged_pitch` apart in working memory.
  Copy channels(const std::vector<Segment>& segments, const View& view, const Activations& tensor,
                int64_t count, int64_t staged_pitch) const {
    return {segments.data(),        static_cast<int64_t>(segments.size()),
            view.stride[3],         count,
            tensor.channel_pitch(), staged_pitch,
            half_precision_};
  }

  // The same segment of several rows of a matrix.
  Copy rows(const Segment& segment, int64_t count, int64_t tensor_pitch, int64_t staged_pitch) const {
    return {&segment, 1, 1, count, tensor_pitch, staged_pitch, half_precision_};
  }

  void stage(const Copy& copy, const char* tensor, int64_t first_element, float* staged) const {
    routines_.stage(copy, tensor + bytes(first_element), staged);
  }

  void unstage(const Copy& copy, const float* staged, char* tensor, int64_t first_element) const {
    routines_.unstage(copy, staged, tensor + bytes(first_element));
  }

  int64_t bytes(int64_t elements) const { return elements * (half_precision_ ? 2 : 4); }

 private:
  const Routines& routines_;
  bool half_precision_;
};

}  // namespace abele::conv
