// Chooses a routine for a dense product, and shares it out.
#include "dense/multiply.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "scratch.h"

namespace abele::dense {
namespace {

// Up to this many rows, `right` is not copied.
constexpr int64_t kFewRows = 4;
// The columns of y that one task of such a product keeps in the first-level cache, at most.
constexpr int64_t kStreamedFloats = 4096;

// The panels of one pass take about 4 MB, so that they stay in the last-level cache.
constexpr int64_t kPassFloats = 1 << 20, kPassDepth = 4 * kBlockDepth;

// A smaller task spends too much of its time on fetching panels, or on copying blocks.
constexpr int64_t kLeastColumns = 64, kLeastRows = 192;

int64_t round_up(int64_t value, int64_t multiple) { return divide_up(value, multiple) * multiple; }

Range shifted(Range range, int64_t by) { return {range.begin + by, range.end + by}; }

void multiply_streamed(const Problem& problem, const Routines& routines, const Workers& workers) {
  // Long runs of a stored row are read fastest, so untransposed columns are cut as little as may be.
  const int64_t for_cache = divide_up(problem.rows * problem.columns, kStreamedFloats);
  const Split columns(problem.columns, routines.tile_columns,
                      problem.right.transposed ? workers.tasks() : round_up(for_cache, workers.count()));
  workers.for_each(columns.count(), [&](int64_t part) { routines.streamed(problem, columns[part]); });
}

// Lends each running task a block. Tasks must not throw, so all are allocated beforehand.
class Blocks {
 public:
  Blocks(float* data, int64_t floats, int64_t count) : data_(data), floats_(floats), lent_(count) {}

  template <class Body>
  void borrow(const Body& body) {
    size_t index = 0;
    while (lent_[index].exchange(true)) index = (index + 1) % lent_.size();
    body(data_ + index * floats_);
    lent_[index] = false;
  }

 private:
  float* data_;
  int64_t floats_;
  std::vector<std::atomic<bool>> lent_;
};

void multiply_pass(const Problem& problem, const Panels& panels, Blocks& blocks, const Routines& routines,
                   const Workers& workers) {
  const int64_t height = panels.rows.end - panels.rows.begin;
  const int64_t depth_blocks = divide_up(panels.depths.end - panels.depths.begin, kBlockDepth);
  const Split packed(height, routines.tile_rows, divide_up(2 * workers.count(), depth_blocks));
  workers.for_each(packed.count() * depth_blocks, [&](int64_t task) {
    const int64_t depth = panels.depths.begin + task % depth_blocks * kBlockDepth;
    routines.pack(problem, panels, shifted(packed[task / depth_blocks], panels.rows.begin),
                  {depth, std::min(depth + kBlockDepth, panels.depths.end)});
  });

  const int64_t widest = round_up(divide_up(problem.columns, kBlockColumns), workers.count());
  const Split columns(problem.columns, routines.tile_columns,
                      std::min(widest, divide_up(problem.columns, kLeastColumns)));
  const int64_t needed = divide_up(workers.count(), columns.count());
  const int64_t spare = std::min(divide_up(workers.tasks(), columns.count()), height / kLeastRows);
  const Split rows(height, routines.tile_rows, std::max(needed, spare));
  workers.for_each(rows.count() * columns.count(), [&](int64_t task) {
    blocks.borrow([&](float* block) {
      routines.blocked(problem, panels, shifted(rows[task / columns.count()], panels.rows.begin),
                       columns[task % columns.count()], block);
    });
  });
}

void multiply_blocked(const Problem& problem, const Routines& routines, const Workers& workers) {
  const int64_t depth_blocks = divide_up(std::min(problem.depth, kPassDepth), kBlockDepth);
  const int64_t tiles = divide_up(problem.rows, routines.tile_rows);
  const int64_t passes = divide_up(tiles * depth_blocks * routines.panel_floats, kPassFloats);
  const int64_t panel_floats = divide_up(tiles, passes) * depth_blocks * routines.panel_floats;
  const Scratch space((panel_floats + workers.count() * routines.block_floats) * sizeof(float));
  Blocks blocks(space.as<float>() + panel_floats, routines.block_floats, workers.count());

  const Split rows(problem.rows, routines.tile_rows, passes);
  for (int64_t pass = 0; pass < rows.count(); ++pass) {
    for (int64_t depth = 0; depth < problem.depth; depth += kPassDepth) {
      const Panels panels = {
          space.as<float>(), rows[pass], {depth, std::min(depth + kPassDepth, problem.depth)}};
      multiply_pass(problem, panels, blocks, routines, workers);
    }
  }
}

}  // namespace

void multiply(const Problem& problem, const Routines& routines, const Workers& workers) {
  const bool streams =
      problem.rows <= kFewRows && problem.left.element == Element::kFloat32 && !problem.left.transposed;
  (streams ? multiply_streamed : multiply_blocked)(problem, routines, workers);
}

}  // namespace abele::dense
