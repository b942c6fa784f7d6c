#include "conv/tiling.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "conv/workspace.h"

namespace abele::conv {
namespace {

// Rough costs in cycles, which only have to rank layouts.
constexpr double kSegmentCycles = 6, kZeroCycles = 0.05;
double element_cycles(int64_t stride) { return stride == 1 ? 0.2 : stride == 2 ? 0.5 : 1; }

}  // namespace

View::View(const Activations& tensor, int64_t groups, const Index& stride)
    : extents(tensor.extents),
      pitch{groups * tensor.channels * tensor.channel_pitch(), extents[2] * extents[3], extents[3], 1},
      stride(stride) {}

Taps forward_taps(const Problem& problem) {
  Taps taps;
  for (int axis = 0; axis < kAxes; ++axis) {
    for (int64_t tap = 0; tap < problem.kernel[axis]; ++tap) {
      taps[axis].push_back(tap * problem.dilation[axis] - problem.before[axis]);
    }
  }
  return taps;
}

Tiling::Planes::Planes(const std::vector<int64_t>& taps, int64_t stride, bool unfolded) {
  const int64_t least = *std::min_element(taps.begin(), taps.end());
  std::map<int64_t, int64_t> numbers;
  for (const int64_t tap : taps) {
    const auto [found, is_new] = numbers.emplace(unfolded ? tap : (tap - least) % stride, offset.size());
    if (is_new) offset.push_back(tap);
    plane.push_back(found->second);
    offset[plane.back()] = std::min(offset[plane.back()], tap);
  }
  halo.resize(offset.size());
  for (size_t tap = 0; tap < taps.size(); ++tap) {
    shift.push_back((taps[tap] - offset[plane[tap]]) / stride);
    halo[plane[tap]] = std::max(halo[plane[tap]], shift.back());
    longest_halo = std::max(longest_halo, shift.back());
  }
}

int64_t Tiling::fewest_planes(const View& data, const Taps& taps) {
  int64_t planes = 1;
  for (int axis = 0; axis < kAxes; ++axis) planes *= smaller(data.stride[axis], taps[axis].size());
  return planes;
}

Tiling::Tiling(const View& data, const Taps& taps, const Index& grid, int64_t positions, double products,
               int lanes)
    : data_(data), grid_(grid), lanes_(lanes) {
  for (int axis = kAxes; axis-- > 0;) {
    counts_[axis] = divide_up(grid[axis], positions);
    size_[axis] = divide_up(grid[axis], counts_[axis]);
    positions = counts_[axis] == 1 ? positions / size_[axis] : 1;
  }

  Planes choices[kAxes][2];
  int choosable = 0;
  for (int axis = 0; axis < kAxes; ++axis) {
    choices[axis][0] = Planes(taps[axis], data.stride[axis], false);
    if (choices[axis][0].longest_halo == 0) continue;
    choices[axis][1] = Planes(taps[axis], data.stride[axis], true);
    choosable |= 1 << axis;
  }
  int best = 0;
  double least_cycles = std::numeric_limits<double>::infinity();
  for (int unfolded = 0; unfolded <= choosable; ++unfolded) {
    if (unfolded & ~choosable) continue;
    std::array<const Planes*, kAxes> layout;
    for (int axis = 0; axis < kAxes; ++axis) layout[axis] = &choices[axis][unfolded >> axis & 1];
    if (const double cycles = estimate_cycles(layout, products); cycles < least_cycles) {
      least_cycles = cycles;
      best = unfolded;
    }
  }

  const int64_t overlap = shared_zeros(choices[3][best >> 3 & 1]);
  int64_t floats = 1;
  for (int axis = kAxes; axis-- > 0;) {
    axes_[axis] = std::move(choices[axis][best >> axis & 1]);
    plane_counts_[axis] = axes_[axis].offset.size();
    pitch_[axis] = floats;
    floats *= size_[axis] + axes_[axis].longest_halo - (axis == 3 ? overlap : 0);
  }
  planes_ = product(plane_counts_);
  // The last vector of positions may reach past the data.
  plane_pitch_ = spread_pitch(floats + overlap + lanes - 1);
}

// How many of the zeros that end a padded row can also begin the next, which narrows the gap between them.
int64_t Tiling::shared_zeros(const Planes& columns) const {
  if (counts_[3] > 1) return 0;
  const int64_t stride = data_.stride[3], width = size_[3] + columns.longest_halo;
  int64_t shared = columns.longest_halo;
  for (const int64_t first : columns.offset) {
    shared =
        std::min({shared, divide_up(-first, stride), width - divide_up(data_.extents[3] - first, stride)});
  }
  return std::max<int64_t>(shared, 0);
}

double Tiling::estimate_cycles(const std::array<const Planes*, kAxes>& layout, double products) const {
  const int64_t row_pitch = size_[3] + layout[3]->longest_halo - shared_zeros(*layout[3]);
  double planes = 1, floats = 1, positions = 1;
  for (int axis = kAxes; axis-- > 0;) {
    planes *= layout[axis]->offset.size();
    positions += (size_[axis] - 1) * floats;
    floats *= axis == 3 ? row_pitch : size_[axis] + layout[axis]->longest_halo;
  }
  const double rows = floats / row_pitch;
  const double copying = rows * kSegmentCycles + floats * (element_cycles(data_.stride[3]) + kZeroCycles);
  return planes * copying + std::ceil(positions / lanes_) * products / 2;
}

Tile Tiling::operator[](int64_t number) const {
  Tile tile = {unravel(number, counts_), {}};
  for (int axis = 0; axis < kAxes; ++axis) {
    tile.begin[axis] *= size_[axis];
    tile.size[axis] = smaller(size_[axis], grid_[axis] - tile.begin[axis]);
  }
  return tile;
}

int64_t Tiling::span(const Tile& tile) const {
  int64_t positions = 1;
  for (int axis = 0; axis < kAxes; ++axis) positions += (tile.size[axis] - 1) * pitch_[axis];
  return positions;
}

int64_t Tiling::offset(const Index& tap) const {
  int64_t plane = 0, shift = 0;
  for (int axis = 0; axis < kAxes; ++axis) {
    plane = plane * plane_counts_[axis] + axes_[axis].plane[tap[axis]];
    shift += axes_[axis].shift[tap[axis]] * pitch_[axis];
  }
  return plane * plane_pitch_ + shift;
}

void Tiling::data_segments(const Tile& tile, std::vector<Segment>& segments) const {
  segments.clear();
  for (int64_t number = 0; number < planes_; ++number) {
    const Index plane = unravel(number, plane_counts_);
    Tile with_halo = tile;
    Index offset;
    for (int axis = 0; axis < kAxes; ++axis) {
      with_halo.size[axis] += axes_[axis].halo[plane[axis]];
      offset[axis] = axes_[axis].offset[plane[axis]];
    }
    append_segments(with_halo, data_, offset, number * plane_pitch_, segments);
  }
}

void Tiling::grid_segments(const Tile& tile, const View& view, const Index& offset,
                           std::vector<Segment>& segments) const {
  segments.clear();
  append_segments(tile, view, offset, 0, segments);
}

void Tiling::append_segments(const Tile& tile, const View& view, const Index& offset, int64_t staged,
                             std::vector<Segment>& segments) const {
  // The part of the tile that falls inside the tensor.
  Index count, step;
  int64_t tensor = 0;
  for (int axis = 0; axis < kAxes; ++axis) {
    const int64_t stride = view.stride[axis], first = tile.begin[axis] * stride + offset[axis];
    const int64_t skipped = first < 0 ? divide_up(-first, stride) : 0;
    count[axis] = smaller(tile.size[axis], divide_up(view.extents[axis] - first, stride)) - skipped;
    if (count[axis] <= 0) return;
    tensor += (first + skipped * stride) * view.pitch[axis];
    staged += skipped * pitch_[axis];
    step[axis] = count[axis] > 1 ? stride * view.pitch[axis] : 0;
  }
  for (int64_t image = 0; image < count[0]; ++image) {
    for (int64_t layer = 0; layer < count[1]; ++layer) {
      for (int64_t row = 0; row < count[2]; ++row) {
        const Segment next = {tensor + image * step[0] + layer * step[1] + row * step[2],
                              staged + image * pitch_[0] + layer * pitch_[1] + row * pitch_[2], count[3]};
        Segment* last = segments.empty() ? nullptr : &segments.back();
        if (last && next.staged == last->staged + last->count &&
            next.tensor == last->tensor + last->count * view.stride[3]) {
          last->count += next.count;
        } else {
          segments.push_back(next);
        }
      }
    }
  }
}

}  // namespace abele::conv
