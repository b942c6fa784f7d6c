// The gradient of the weight: for each of its elements, a dot product of dy with the staged x.
//
// A small weight gives threads too little to share, so the tiles are cut into slices as well, whose sums are
// added at the end. The shape alone decides tiles and slices, and with them the order of additions.

#include <algorithm>

#include "conv/transfer.h"
#include "conv/workspace.h"

namespace abele::conv {
namespace {

// The rows of dy that are staged together stay in the first-level cache, and x in the second.
constexpr int64_t kBlockRows = 12, kGradientFloats = kBlockRows * 448, kDataFloats = 64 * 1024;
constexpr int64_t kFewestPositions = 64, kMostPositions = 2048;
// The part of the weight that one task sums.
constexpr int64_t kTaskRows = 192, kTaskColumns = 576;
constexpr int64_t kMostSlices = 32, kSliceTiles = 2, kSlicedFloats = 512 * 1024;

// A part of the weight, and the tiles that are summed for it.
struct Task {
  Range groups, rows, channels, tiles;
};

class WeightGradient {
 public:
  WeightGradient(const Problem& problem, const char* x, const char* dy, const Routines& routines)
      : problem_(problem),
        x_(x),
        dy_(dy),
        routines_(routines),
        transfer_(routines, problem.half_precision),
        x_view_(problem.x, problem.groups, problem.stride),
        y_view_(problem.y, problem.groups, {1, 1, 1, 1}),
        taps_(product(problem.kernel)),
        tiling_(choose_tiling()),
        gradient_pitch_(spread_pitch(tiling_.vectors(tiling_[0]) * routines.lanes)),
        task_channels_(std::clamp<int64_t>(
            smaller(kDataFloats / tiling_.channel_pitch(), kTaskColumns / taps_), 1, problem.x.channels)),
        offsets_(task_channels_ * taps_ + kColumnGroup) {
    for (int64_t tap = 0; tap < taps_; ++tap) {
      const int64_t offset = tiling_.offset(unravel(tap, problem.kernel));
      for (int64_t channel = 0; channel < task_channels_; ++channel) {
        offsets_[channel * taps_ + tap] = channel * tiling_.channel_pitch() + offset;
      }
    }
  }

  void run(char* dweight, const Workers& workers) const {
    const int64_t weights = problem_.weight_count(), tiles = tiling_.count();
    const Split slices(
        tiles, 1, std::min({kMostSlices / problem_.groups, tiles / kSliceTiles, kSlicedFloats / weights}));
    const Split channels(problem_.x.channels, 1, divide_up(problem_.x.channels, task_channels_));
    const int64_t group_parts = std::max(divide_up(weights, kTaskRows * kTaskColumns),
                                         divide_up(workers.tasks(), slices.count() * channels.count()));
    const Split groups(problem_.groups, 1, group_parts);
    const int64_t others = slices.count() * channels.count() * groups.count();
    const Split rows = split_rows(problem_.y.channels, kTaskRows, others, workers);

    thread_local KeptFloats kept;
    float* const partials = slices.count() > 1 ? kept.reserve(slices.count() * weights) : nullptr;
    const Index counts = {slices.count(), groups.count(), rows.count(), channels.count()};
    for_each_task(workers, product(counts), [&](int64_t number, Workspace& workspace) {
      const Index index = unravel(number, counts);
      const Task task = {groups[index[1]], rows[index[2]], channels[index[3]], slices[index[0]]};
      if (partials) {
        compute(task, Transfer(routines_, false), reinterpret_cast<char*>(partials + index[0] * weights),
                workspace);
      } else {
        compute(task, transfer_, dweight, workspace);
      }
    });
    if (partials) add_slices(partials, slices.count(), dweight, workers);
  }

 private:
  Tiling choose_tiling() const {
    const Taps taps = forward_taps(problem_);
    const int64_t positions = smaller(kGradientFloats / smaller(problem_.y.channels, kBlockRows),
                                      kDataFloats / Tiling::fewest_planes(x_view_, taps));
    return Tiling(x_view_, taps, problem_.y.extents, std::clamp(positions, kFewestPositions, kMostPositions),
                  std::clamp<double>(problem_.y.channels, 1.5, kTaskRows) * taps_, routines_.lanes);
  }

  void compute(const Task& task, const Transfer& output, char* target, Workspace& workspace) const {
    const Activations &x = problem_.x, &y = problem_.y;
    const int64_t channels = task.channels.end - task.channels.begin, columns = channels * taps_;
    const int64_t rows = task.rows.end - task.rows.begin;
    const int64_t sum_pitch = spread_pitch(columns), group_pitch = rows * sum_pitch;
    // The last group of columns may read a few channels that are not the task's.
    const int64_t staged_floats = smaller(channels + kColumnGroup, task_channels_) * tiling_.channel_pitch();
    const int64_t gradient_floats = smaller(rows, kBlockRows) * gradient_pitch_;
    float* const staged = workspace.data.reserve(staged_floats);
    float* const gradients = workspace.factors.reserve(gradient_floats);
    float* const sums = workspace.sums.reserve((task.groups.end - task.groups.begin) * group_pitch);
    std::vector<Segment>&x_segments = workspace.data_segments, &y_segments = workspace.grid_segments[0];

    for (int64_t number = task.tiles.begin; number < task.tiles.end; ++number) {
      const Tile tile = tiling_[number];
      tiling_.data_segments(tile, x_segments);
      tiling_.grid_segments(tile, y_view_, {}, y_segments);
      std::fill_n(staged, staged_floats, 0.0f);
      std::fill_n(gradients, gradient_floats, 0.0f);
      const int64_t vectors = tiling_.vectors(tile);
      for (int64_t group = task.groups.begin; group < task.groups.end; ++group) {
        transfer_.stage(transfer_.channels(x_segments, x_view_, x, channels, tiling_.channel_pitch()), x_,
                        (group * x.channels + task.channels.begin) * x.channel_pitch(), staged);
        for (int64_t row = 0; row < rows; row += kBlockRows) {
          const int64_t count = smaller(kBlockRows, rows - row);
          transfer_.stage(transfer_.channels(y_segments, y_view_, y, count, gradient_pitch_), dy_,
                          (group * y.channels + task.rows.begin + row) * y.channel_pitch(), gradients);
          routines_.dots({gradients, gradient_pitch_, count, staged, vectors, offsets_.data(), columns,
                          sums + (group - task.groups.begin) * group_pitch + row * sum_pitch, sum_pitch,
                          number > task.tiles.begin});
        }
      }
    }

    const Segment segment = {task.channels.begin * taps_, 0, columns};
    const int64_t pitch = x.channels * taps_;
    for (int64_t group = task.groups.begin; group < task.groups.end; ++group) {
      output.unstage(output.rows(segment, rows, pitch, sum_pitch),
                     sums + (group - task.groups.begin) * group_pitch, target,
                     (group * y.channels + task.rows.begin) * pitch);
    }
  }

  void add_slices(float* partials, int64_t slices, char* dweight, const Workers& all_workers) const {
    const int64_t weights = problem_.weight_count();
    const Workers workers = all_workers.enough_for(slices * weights);
    const Split parts(weights, kLineFloats, workers.tasks());
    workers.for_each(parts.count(), [&](int64_t part) {
      const auto [begin, end] = parts[part];
      for (int64_t slice = 1; slice < slices; ++slice) {
        for (int64_t i = begin; i < end; ++i) partials[i] += partials[slice * weights + i];
      }
      const Segment segment = {begin, begin, end - begin};
      transfer_.unstage(transfer_.rows(segment, 1, 0, 0), partials, dweight, 0);
    });
  }

  const Problem& problem_;
  const char *const x_, *const dy_;
  const Routines& routines_;
  const Transfer transfer_;
  const View x_view_, y_view_;
  const int64_t taps_;
  const Tiling tiling_;
  const int64_t gradient_pitch_, task_channels_;
  std::vector<int64_t> offsets_;  // By column.
};

}  // namespace

void weight_gradient(const Problem& problem, const char* x, const char* dy, char* dweight,
                     const Routines& routines, const Workers& workers) {
  WeightGradient(problem, x, dy, routines).run(dweight, workers);
}

}  // namespace abele::conv
