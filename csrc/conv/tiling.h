// Cutting a grid of positions into tiles, and laying out the data that a tile reads.
//
// A channel's data is staged as planes: dense, zero-padded copies, in which each tap of the kernel reads
// position p of the tile at a fixed offset from p. Along an axis, taps that are a multiple of the stride
// apart can share a plane that is longer by a halo. That saves copying, but the halo leaves gaps between the
// tile's rows, which are computed and thrown away. So each axis is either shared in this way or unfolded
// into a plane for every tap, whichever is estimated to be faster.
#pragma once

#include <vector>

#include "conv/problem.h"

namespace abele::conv {

// How a tensor is seen from the grid: position o falls on o * stride, plus some offset.
struct View {
  View(const Activations& tensor, int64_t groups, const Index& stride);

  Index extents, pitch, stride;
};

// For each axis, the offset that each tap of the kernel reads.
using Taps = std::array<std::vector<int64_t>, kAxes>;

// The taps of the convolution itself, which read x from the grid of y.
Taps forward_taps(const Problem&);

struct Tile {
  Index begin, size;
};

class Tiling {
 public:
  // A tile has at most `positions`. Each costs `products` multiplications for every channel that is staged.
  Tiling(const View& data, const Taps& taps, const Index& grid, int64_t positions, double products,
         int lanes);

  // The fewest planes that a channel can have.
  static int64_t fewest_planes(const View& data, const Taps& taps);

  int64_t count() const { return product(counts_); }
  Tile operator[](int64_t number) const;

  // A tile's positions and the gaps between them. The first tile has the most.
  int64_t span(const Tile&) const;
  int64_t vectors(const Tile& tile) const { return divide_up(span(tile), lanes_); }

  // The distance between the rows of a plane.
  int64_t row_pitch() const { return pitch_[2]; }

  // The floats that one staged channel takes.
  int64_t channel_pitch() const { return planes_ * plane_pitch_; }

  // Where in a staged channel this tap reads the tile's first position.
  int64_t offset(const Index& tap) const;

  // What to copy to stage a channel. Everything else must be zero.
  void data_segments(const Tile&, std::vector<Segment>& segments) const;

  // Where the tile's positions lie in a tensor that has one element for each, at `offset`.
  void grid_segments(const Tile&, const View&, const Index& offset, std::vector<Segment>& segments) const;

 private:
  // The planes of one axis.
  struct Planes {
    Planes() = default;
    Planes(const std::vector<int64_t>& taps, int64_t stride, bool unfolded);

    std::vector<int64_t> offset, halo;  // By plane.
    std::vector<int64_t> plane, shift;  // By tap.
    int64_t longest_halo = 0;
  };

  int64_t shared_zeros(const Planes& columns) const;
  double estimate_cycles(const std::array<const Planes*, kAxes>&, double products) const;
  void append_segments(const Tile&, const View&, const Index& offset, int64_t staged,
                       std::vector<Segment>& segments) const;

  View data_;
  Index grid_, size_, counts_, pitch_, plane_counts_;
  std::array<Planes, kAxes> axes_;
  int64_t planes_, plane_pitch_, lanes_;
};

}  // namespace abele::conv
