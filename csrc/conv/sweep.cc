// The convolution and the gradient of its data. Both sweep the weight over one tensor to make another.
//
// With a stride, neighbouring elements of the data's gradient meet different taps. The elements that meet
// the same ones form a phase, which is a convolution of dy with a stride of 1. All phases share the staged
// dy.

#include <algorithm>
#include <cstring>
#include <limits>
#include <map>

#include "conv/transfer.h"
#include "conv/workspace.h"

namespace abele::conv {
namespace {

// A task's staged data and sums should fit the second-level cache.
constexpr int64_t kCachedFloats = 96 * 1024;
constexpr int64_t kFewestPositions = 64, kEfficientPositions = 256, kMostPositions = 2048;
// Down to kEfficientPositions, tiles shrink so that threads have this many.
constexpr int64_t kTilesToShare = 16;
// The channels of the result that share one staging of the data, and one of the weights.
constexpr int64_t kTaskRows = 256, kFewestTaskRows = 12, kBlockRows = 128;
// Limits on the channels of the data that are staged together.
constexpr int64_t kBlockChannels = 128, kBlockSteps = 256, kBlockWeights = 1024;
// Rows of weights that lie a multiple of this apart compete for one set of the first-level cache. They are
// copied, unless so few vectors of positions read them that it would not pay.
constexpr int64_t kCacheWayFloats = 1024, kFewVectors = 8;
// Small channels of a depthwise layer are staged together, up to this size. One at a time, each would be read
// before the processor had finished writing it.
constexpr int64_t kDepthwiseFloats = 512;

// The elements of the result at `offset` from the grid, and the taps that they meet.
struct Phase {
  Index offset;
  std::vector<int64_t> taps;
};

// What tells the convolution from the gradient of its data.
struct Direction {
  Activations data, result;
  Index data_stride, result_stride, grid;
  Taps taps;
  std::vector<Phase> phases;
  bool transposed;  // Whether the weight's first axis is the data's channels.
};

class Sweep {
 public:
  Sweep(const Problem& problem, const Direction& direction, const Routines& routines, const Workers& workers)
      : problem_(problem),
        direction_(direction),
        routines_(routines),
        workers_(workers),
        transfer_(routines, problem.half_precision),
        data_view_(direction.data, problem.groups, direction.data_stride),
        result_view_(direction.result, problem.groups, direction.result_stride),
        taps_(product(problem.kernel)),
        phases_(direction.phases.size()),
        block_channels_(choose_block_channels()),
        task_rows_(smaller(direction.result.channels, std::max(kTaskRows / phases_, kFewestTaskRows))),
        tiling_(data_view_, direction.taps, direction.grid, choose_positions(),
                std::max<double>(task_rows_, 1.5) * taps_, routines.lanes),
        sum_pitch_(spread_pitch(tiling_.span(tiling_[0]) + routines.lanes - 1)),
        weight_pitch_(spread_pitch(
            taps_ * (direction.transposed ? smaller(task_rows_, kBlockRows) : block_channels_))) {
    list_steps();
    list_stencil_steps();
  }

  void run(const char* data, const char* weight, char* result) const {
    const int64_t tiles = tiling_.count();
    const Split groups(problem_.groups, 1, divide_up(workers_.tasks(), tiles));
    const int64_t others = tiles * groups.count();
    const Split rows = split_rows(direction_.result.channels, task_rows_, others, workers_);
    for_each_task(workers_, others * rows.count(), [&](int64_t task, Workspace& workspace) {
      const int64_t other = task / rows.count();
      const Tile tile = tiling_[other % tiles];
      if (is_depthwise())
        return compute_depthwise(tile, groups[other / tiles], data, weight, result, workspace);
      compute(tile, groups[other / tiles], rows[task % rows.count()], data, weight, result, workspace);
    });
  }

 private:
  // The blocks of channels and the tiles decide the order of additions, so neither depends on the threads.
  int64_t choose_block_channels() const {
    int64_t phase_taps = 1;
    for (const Phase& phase : direction_.phases)
      phase_taps = std::max<int64_t>(phase_taps, phase.taps.size());
    const int64_t most = std::clamp<int64_t>(
        smaller(kBlockSteps / phase_taps, std::max<int64_t>(kBlockWeights / taps_, 16)), 1, kBlockChannels);
    return divide_up(direction_.data.channels, divide_up(direction_.data.channels, most));
  }

  int64_t choose_positions() const {
    const int64_t floats =
        task_rows_ * phases_ + block_channels_ * Tiling::fewest_planes(data_view_, direction_.taps);
    const int64_t share = divide_up(product(direction_.grid) * problem_.groups, kTilesToShare);
    return std::clamp(smaller(kCachedFloats / floats, std::max(share, kEfficientPositions)), kFewestPositions,
                      kMostPositions);
  }

  // Channel by channel, so that a short last block takes the first steps.
  void list_steps() {
    const int64_t weight_step = direction_.transposed ? weight_pitch_ : taps_;
    if (block_channels_ * std::max(weight_step, tiling_.channel_pitch()) >
        std::numeric_limits<int32_t>::max()) {
      throw std::bad_alloc();
    }
    for (const Phase& phase : direction_.phases) {
      std::vector<Step>& steps = steps_.emplace_back(block_channels_ * phase.taps.size());
      for (size_t i = 0; i < phase.taps.size(); ++i) {
        const int64_t tap = phase.taps[i], offset = tiling_.offset(unravel(tap, problem_.kernel));
        for (int64_t channel = 0; channel < block_channels_; ++channel) {
          steps[channel * phase.taps.size() + i] = {
              static_cast<int32_t>(channel * weight_step + tap),
              static_cast<int32_t>(channel * tiling_.channel_pitch() + offset)};
        }
      }
    }
  }

  bool is_depthwise() const {
    return direction_.data.channels == 1 && direction_.result.channels == 1 && phases_ == 1;
  }

  // The top row of the kernel, if it suits a Stencil.
  void list_stencil_steps() {
    const int64_t height = problem_.kernel[2], width = problem_.kernel[3];
    const bool suits = is_depthwise() && height > 1 && height % 2 == 1 && height <= kTallestStencil;
    if (!suits) return;
    const int64_t top = direction_.transposed ? height - 1 : 0, down = direction_.transposed ? -1 : 1;
    for (int64_t row = 1; row < height; ++row) {
      const int64_t distance = tiling_.offset({0, 0, top + down * row, 0}) - tiling_.offset({0, 0, top, 0});
      if (distance != row * tiling_.row_pitch()) return;
    }
    for (const Step& step : steps_[0]) {
      if (step.weight / width % height == top) stencil_steps_.push_back(step);
    }
  }

  // The weights between some channels of the result and of the data, and the pitch of their rows.
  std::pair<const float*, int64_t> block_of_weights(const char* weight, int64_t group, Range rows,
                                                    Range channels, bool is_read_little,
                                                    float* staged) const {
    const Range outer = direction_.transposed ? channels : rows;
    const Range inner = direction_.transposed ? rows : channels;
    const int64_t pitch = problem_.x.channels * taps_;
    const int64_t first = (group * problem_.y.channels + outer.begin) * pitch + inner.begin * taps_;
    if (!problem_.half_precision && !direction_.transposed &&
        (is_read_little || pitch % kCacheWayFloats != 0)) {
      return {reinterpret_cast<const float*>(weight) + first, pitch};
    }
    const Segment segment = {0, 0, (inner.end - inner.begin) * taps_};
    transfer_.stage(transfer_.rows(segment, outer.end - outer.begin, pitch, weight_pitch_), weight, first,
                    staged);
    return {staged, direction_.transposed ? taps_ : weight_pitch_};
  }

  void compute_depthwise(const Tile& tile, Range groups, const char* data, const char* weight, char* result,
                         Workspace& workspace) const {
    const Activations &from = direction_.data, &to = direction_.result;
    const int64_t pitch = tiling_.channel_pitch(), together = divide_up(kDepthwiseFloats, pitch);
    float* const staged = workspace.data.reserve(together * pitch);
    float* const sums = workspace.sums.reserve(together * sum_pitch_);
    float* const weights = workspace.factors.reserve(together * taps_);
    std::fill_n(staged, together * pitch, 0.0f);
    tiling_.data_segments(tile, workspace.data_segments);
    tiling_.grid_segments(tile, result_view_, direction_.phases[0].offset, workspace.grid_segments[0]);
    const int64_t vectors = tiling_.vectors(tile), steps = steps_[0].size();
    const int64_t rows = divide_up(tiling_.span(tile), tiling_.row_pitch()), width = problem_.kernel[3];

    for (int64_t group = groups.begin; group < groups.end; group += together) {
      const int64_t count = smaller(together, groups.end - group);
      const Segment all_taps = {0, 0, count * taps_};
      transfer_.stage(transfer_.rows(all_taps, 1, 0, 0), weight, group * taps_, weights);
      transfer_.stage(transfer_.channels(workspace.data_segments, data_view_, from, count, pitch), data,
                      group * from.channel_pitch(), staged);
      for (int64_t i = 0; i < count; ++i) {
        if (stencil_steps_.empty() || rows < kStencilRows) {
          routines_.correlate({weights + i * taps_, 0, 1, staged + i * pitch, vectors, steps_[0].data(),
                               steps, sums + i * sum_pitch_, sum_pitch_, false});
        } else {
          routines_.stencil({weights + i * taps_, direction_.transposed ? -width : width, problem_.kernel[2],
                             staged + i * pitch, rows, tile.size[3], tiling_.row_pitch(),
                             stencil_steps_.data(), static_cast<int64_t>(stencil_steps_.size()),
                             sums + i * sum_pitch_});
        }
      }
      transfer_.unstage(transfer_.channels(workspace.grid_segments[0], result_view_, to, count, sum_pitch_),
                        sums, result, group * to.channel_pitch());
    }
  }

  void compute(const Tile& tile, Range groups, Range rows, const char* data, const char* weight, char* result,
               Workspace& workspace) const {
    const Activations &from = direction_.data, &to = direction_.result;
    const int64_t row_count = rows.end - rows.begin, phase_pitch = row_count * sum_pitch_;
    const int64_t staged_floats = block_channels_ * tiling_.channel_pitch();
    float* const staged = workspace.data.reserve(staged_floats);
    float* const sums = workspace.sums.reserve(phases_ * phase_pitch);
    float* const weights = workspace.factors.reserve(
        weight_pitch_ * (direction_.transposed ? block_channels_ : smaller(row_count, kBlockRows)));
    std::fill_n(staged, staged_floats, 0.0f);
    tiling_.data_segments(tile, workspace.data_segments);
    std::vector<std::vector<Segment>>& result_segments = workspace.grid_segments;
    if (static_cast<int64_t>(result_segments.size()) < phases_) result_segments.resize(phases_);
    for (int64_t phase = 0; phase < phases_; ++phase) {
      tiling_.grid_segments(tile, result_view_, direction_.phases[phase].offset, result_segments[phase]);
    }
    const int64_t vectors = tiling_.vectors(tile);
    const int64_t block_rows = divide_up(row_count, divide_up(row_count, kBlockRows));

    for (int64_t group = groups.begin; group < groups.end; ++group) {
      for (int64_t channel = 0; channel < from.channels; channel += block_channels_) {
        const int64_t channels = smaller(block_channels_, from.channels - channel);
        transfer_.stage(
            transfer_.channels(workspace.data_segments, data_view_, from, channels, tiling_.channel_pitch()),
            data, (group * from.channels + channel) * from.channel_pitch(), staged);
        for (int64_t row = rows.begin; row < rows.end; row += block_rows) {
          const int64_t end = smaller(row + block_rows, rows.end);
          const auto [block, pitch] = block_of_weights(
              weight, group, {row, end}, {channel, channel + channels}, vectors <= kFewVectors, weights);
          for (int64_t phase = 0; phase < phases_; ++phase) {
            const int64_t steps = channels * direction_.phases[phase].taps.size();
            routines_.correlate({block, pitch, end - row, staged, vectors, steps_[phase].data(), steps,
                                 sums + phase * phase_pitch + (row - rows.begin) * sum_pitch_, sum_pitch_,
                                 channel > 0});
          }
          if (channel + channels < from.channels) continue;
          for (int64_t phase = 0; phase < phases_; ++phase) {
            transfer_.unstage(
                transfer_.channels(result_segments[phase], result_view_, to, end - row, sum_pitch_),
                sums + phase * phase_pitch + (row - rows.begin) * sum_pitch_, result,
                (group * to.channels + row) * to.channel_pitch());
          }
        }
      }
    }
  }

  const Problem& problem_;
  const Direction& direction_;
  const Routines& routines_;
  const Workers& workers_;
  const Transfer transfer_;
  const View data_view_, result_view_;
  const int64_t taps_, phases_, block_channels_, task_rows_;
  const Tiling tiling_;
  const int64_t sum_pitch_, weight_pitch_;
  std::vector<std::vector<Step>> steps_;  // By phase.
  std::vector<Step> stencil_steps_;
};

constexpr Index kUnitStride = {1, 1, 1, 1};

Direction forward(const Problem& problem) {
  Phase all = {{}, std::vector<int64_t>(product(problem.kernel))};
  for (size_t tap = 0; tap < all.taps.size(); ++tap) all.taps[tap] = tap;
  return {problem.x, problem.y, problem.stride, kUnitStride, problem.y.extents, forward_taps(problem),
          {all},     false};
}

Direction backward(const Problem& problem) {
  Direction direction = {problem.y, problem.x, kUnitStride, problem.stride, {}, forward_taps(problem),
                         {},        true};
  // A tap that read x at q * stride + r adds to dx at r from the grid, and reads dy at -q.
  Taps remainders;
  for (int axis = 0; axis < kAxes; ++axis) {
    const int64_t stride = problem.stride[axis];
    direction.grid[axis] = divide_up(problem.x.extents[axis], stride);
    for (int64_t& offset : direction.taps[axis]) {
      remainders[axis].push_back((offset % stride + stride) % stride);
      offset = (remainders[axis].back() - offset) / stride;
    }
  }
  std::map<Index, size_t> numbers;
  for (int64_t tap = 0; tap < product(problem.kernel); ++tap) {
    Index offset = unravel(tap, problem.kernel);
    for (int axis = 0; axis < kAxes; ++axis) offset[axis] = remainders[axis][offset[axis]];
    const auto [found, is_new] = numbers.emplace(offset, direction.phases.size());
    if (is_new) direction.phases.push_back({offset, {}});
    direction.phases[found->second].taps.push_back(tap);
  }
  return direction;
}

}  // namespace

void convolve(const Problem& problem, const char* x, const char* weight, char* y, const Routines& routines,
              const Workers& workers) {
  if (convolve_by_winograd(problem, x, weight, y, routines, workers)) return;
  Sweep(problem, forward(problem), routines, workers).run(x, weight, y);
}

void data_gradient(const Problem& problem, const char* dy, const char* weight, char* dx,
                   const Routines& routines, const Workers& workers) {
  const Direction direction = backward(problem);
  // Some elements meet no tap at all.
  if (direction.phases.size() < 1.0 * problem.stride[1] * problem.stride[2] * problem.stride[3]) {
    const int64_t elements = problem.groups * problem.x.channels * product(problem.x.extents);
    const Split bytes(Transfer(routines, problem.half_precision).bytes(elements), kCacheLine,
                      workers.tasks());
    workers.for_each(bytes.count(), [&](int64_t part) {
      std::memset(dx + bytes[part].begin, 0, bytes[part].end - bytes[part].begin);
    });
  }
  Sweep(problem, direction, routines, workers).run(dy, weight, dx);
}

}  // namespace abele::conv
