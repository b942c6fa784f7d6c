// Winograd's F(2, 3) (Lavin and Gray, arXiv 1509.09308), for three taps along the last axis or the last two.
// Two results along an axis take four products in place of six, and each still depends only on what it sees.
//
// The grid has a position for each pair of results, or each square of four. Its data is transformed into 4 or
// 16 points, each of which meets its own transformed weights in a product over the channels.

#include <algorithm>
#include <atomic>

#include "conv/transfer.h"
#include "conv/workspace.h"

namespace abele::conv {
namespace {

// With less, the transforms take longer than they save.
constexpr int64_t kFewestChannels = 32, kFewestPositions = 96;
// Every calling thread keeps the transformed weights' memory.
constexpr int64_t kMostWeights = 1 << 22;
constexpr int64_t kTilePositions = 112, kBlockRows = 48;

bool has_three_taps(const Problem& problem, int axis) {
  return problem.kernel[axis] == 3 && problem.stride[axis] == 1 && problem.dilation[axis] == 1;
}

class Winograd {
 public:
  Winograd(const Problem& problem, const Routines& routines, const Workers& workers)
      : problem_(problem),
        routines_(routines),
        workers_(workers),
        transfer_(routines, problem.half_precision),
        is_tall_(problem.kernel[2] > 1),
        points_(is_tall_ ? 16 : 4),
        results_(is_tall_ ? 4 : 2),
        depth_(problem.x.channels * problem.kernel[1]),
        weight_pitch_(spread_pitch(depth_)),
        point_weights_(spread_pitch(problem.groups * problem.y.channels * weight_pitch_)),
        data_view_(problem.x, problem.groups, {1, problem.stride[1], is_tall_ ? 2 : problem.stride[2], 2}),
        result_view_(problem.y, problem.groups, {1, 1, is_tall_ ? 2 : 1, 2}),
        tiling_(data_view_, taps(), grid(), kTilePositions * 16 / points_, points_ * problem.y.channels,
                routines.lanes),
        pitch_(spread_pitch(tiling_.span(tiling_[0]) + routines.lanes - 1)) {
    for (int64_t i = 0; i < depth_; ++i) steps_.push_back({int32_t(i), int32_t(i * pitch_)});
    for (int64_t i = 0; i < problem.kernel[1] * points_; ++i)
      data_offsets_.push_back(tiling_.offset({0, i / points_, i % points_ / 4, i % 4}));
  }

  bool run(const char* x, const char* weight, char* y) const {
    float* const weights = Workspace::of_this_thread().factors.reserve(points_ * point_weights_);
    std::atomic<bool> is_sound = true;
    const Split weight_rows(problem_.groups * problem_.y.channels, 1, workers_.tasks());
    for_each_task(workers_, weight_rows.count(), [&](int64_t task, Workspace& workspace) {
      if (!transform_weights(weight, weight_rows[task], weights, workspace)) is_sound = false;
    });

    const int64_t tiles = tiling_.count(), others = tiles * problem_.groups;
    const Split rows = split_rows(problem_.y.channels, problem_.y.channels, others, workers_);
    for_each_task(workers_, others * rows.count(), [&](int64_t task, Workspace& workspace) {
      const int64_t other = task / rows.count();
      if (is_sound && !compute(tiling_[other % tiles], other / tiles, rows[task % rows.count()], x, weights,
                               y, workspace))
        is_sound = false;
    });
    return is_sound;
  }

 private:
  Taps taps() const {
    Taps taps = forward_taps(problem_);
    for (int axis = is_tall_ ? 2 : 3; axis < kAxes; ++axis) taps[axis].push_back(taps[axis].back() + 1);
    return taps;
  }

  Index grid() const {
    Index grid;
    for (int axis = 0; axis < kAxes; ++axis)
      grid[axis] = divide_up(result_view_.extents[axis], result_view_.stride[axis]);
    return grid;
  }

  // False if a weight is zero.
  bool transform_weights(const char* weight, Range rows, float* target, Workspace& workspace) const {
    const int64_t taps = is_tall_ ? 9 : 3, length = depth_ * taps,
                  vectors = divide_up(depth_, routines_.lanes);
    // What follows a row fills its last vector, and must not look like a zero.
    const int64_t room = (vectors * routines_.lanes + 1) * taps;
    float* const staged = workspace.data.reserve(room);
    std::fill(staged + length, staged + room, 1.0f);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      transfer_.stage(transfer_.rows({0, 0, length}, 1, 0, 0), weight, row * length, staged);
      if (!routines_.transform_weights(
              {staged, nullptr, vectors, is_tall_, target + row * weight_pitch_, point_weights_}))
        return false;
    }
    return true;
  }

  // False if a result is not finite.
  bool compute(const Tile& tile, int64_t group, Range rows, const char* x, const float* weights, char* y,
               Workspace& workspace) const {
    const int64_t point_data = spread_pitch(depth_ * pitch_), point_sums = spread_pitch(kBlockRows * pitch_);
    float* const data = workspace.data.reserve(points_ * point_data + tiling_.channel_pitch());
    float* const sums = workspace.sums.reserve(points_ * point_sums);
    const int64_t vectors = tiling_.vectors(tile), layers = problem_.kernel[1];

    float* const staged = data + points_ * point_data;
    std::fill_n(staged, tiling_.channel_pitch(), 0.0f);
    tiling_.data_segments(tile, workspace.data_segments);
    for (int64_t channel = 0; channel < problem_.x.channels; ++channel) {
      transfer_.stage(transfer_.channels(workspace.data_segments, data_view_, problem_.x, 1, 0), x,
                      (group * problem_.x.channels + channel) * problem_.x.channel_pitch(), staged);
      for (int64_t layer = 0; layer < layers; ++layer) {
        routines_.transform_data({staged, &data_offsets_[layer * points_], vectors, is_tall_,
                                  data + (channel * layers + layer) * pitch_, point_data});
      }
    }

    std::vector<std::vector<Segment>>& segments = workspace.grid_segments;
    if (static_cast<int64_t>(segments.size()) < results_) segments.resize(results_);
    for (int64_t i = 0; i < results_; ++i)
      tiling_.grid_segments(tile, result_view_, {0, 0, i / 2, i % 2}, segments[i]);
    int64_t sum_offsets[16];
    for (int point = 0; point < points_; ++point) sum_offsets[point] = point * point_sums;

    const Split blocks(rows.end - rows.begin, 1, divide_up(rows.end - rows.begin, kBlockRows));
    for (int64_t block = 0; block < blocks.count(); ++block) {
      const int64_t first = group * problem_.y.channels + rows.begin + blocks[block].begin;
      const int64_t count = blocks[block].end - blocks[block].begin;
      for (int point = 0; point < points_; ++point) {
        routines_.correlate({weights + point * point_weights_ + first * weight_pitch_, weight_pitch_, count,
                             data + point * point_data, vectors, steps_.data(), depth_,
                             sums + point * point_sums, pitch_, false});
      }
      for (int64_t row = 0; row < count; ++row) {
        float* const own = sums + row * pitch_;
        if (!routines_.transform_sums({own, sum_offsets, vectors, is_tall_, own, point_sums})) return false;
        for (int64_t i = 0; i < results_; ++i) {
          transfer_.unstage(transfer_.channels(segments[i], result_view_, problem_.y, 1, 0),
                            own + i * point_sums, y, (first + row) * problem_.y.channel_pitch());
        }
      }
    }
    return true;
  }

  const Problem& problem_;
  const Routines& routines_;
  const Workers& workers_;
  const Transfer transfer_;
  const bool is_tall_;
  // Taps along the first spatial axis of a volume add to the depth of the products.
  const int64_t points_, results_, depth_, weight_pitch_, point_weights_;
  const View data_view_, result_view_;
  const Tiling tiling_;
  const int64_t pitch_;
  std::vector<Step> steps_;
  std::vector<int64_t> data_offsets_;
};

}  // namespace

bool convolve_by_winograd(const Problem& problem, const char* x, const char* weight, char* y,
                          const Routines& routines, const Workers& workers) {
  const bool is_tall = has_three_taps(problem, 2);
  const Index& extents = problem.y.extents;
  const bool suits = has_three_taps(problem, 3) && (is_tall || problem.kernel[2] == 1) && extents[3] > 3 &&
                     (!is_tall || extents[2] > 3) && product(extents) >= kFewestPositions &&
                     smaller(problem.x.channels, problem.y.channels) >= kFewestChannels &&
                     problem.weight_count() <= kMostWeights;
  return suits && Winograd(problem, routines, workers).run(x, weight, y);
}

}  // namespace abele::conv
