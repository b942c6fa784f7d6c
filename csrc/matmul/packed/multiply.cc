// Cuts a product into passes, and shares their strips between threads.

#include "matmul/packed/multiply.h"

#include <algorithm>
#include <utility>

#include "scratch.h"

namespace abele::matmul::packed {
namespace {

// Rounding an activation takes as long as this many multiplications.
constexpr double kRoundingCost = 16;
// Passes have a multiple of the rows that the rounded routines keep in registers.
constexpr int64_t kRowAlignment = 12;

// Calls `task(pass, part)` for the parts of each pass's `size(pass)`.
template <class Size, class Task>
void share_out(const std::vector<Pass>& passes, const Workers& workers, const Size& size, const Task& task) {
  const int64_t each = divide_up(workers.tasks(), passes.size());
  workers.for_each(passes.size() * each, [&](int64_t index) {
    const Pass& pass = passes[index / each];
    const int64_t part = index % each, whole = size(pass);
    const Range range = {whole * part / each, whole * (part + 1) / each};
    if (range.begin < range.end) task(pass, range);
  });
}

}  // namespace

void multiply(const Product& product, Isa isa, const Workers& workers) {
  const Routing routing(product.rows);
  if (routing.total() == 0) return;
  const Kernels kernels = routines_of<Routines>(isa).choose(product.matrix);

  std::vector<Pass> passes;
  int64_t bytes = 0;
  for (int64_t expert = 0; expert < product.rows.count; ++expert) {
    const int64_t count = routing.count(expert);
    if (count == 0) continue;
    const Split rows(count, kRowAlignment, divide_up(count, Pass::most_rows(product, isa)));
    for (int64_t part = 0; part < rows.count(); ++part) {
      const auto [begin, end] = rows[part];
      bytes +=
          passes.emplace_back(product, kernels, expert, routing.rows(expert) + begin, end - begin).bytes();
    }
  }
  const Scratch scratch(bytes);
  char* memory = scratch.as<char>();
  for (Pass& pass : passes) pass.use(std::exchange(memory, memory + pass.bytes()));

  const double inputs = double(routing.total()) * product.rows.depth;
  share_out(
      passes, workers.enough_for(kRoundingCost * inputs), [](const Pass& pass) { return pass.count(); },
      [](const Pass& pass, Range rows) { pass.prepare(rows); });
  share_out(
      passes, workers.enough_for(inputs * product.rows.width), [](const Pass& pass) { return pass.strips(); },
      [](const Pass& pass, Range strips) { pass.multiply(strips); });
}

void gather(const Matrix& matrix, const int32_t* indices, int64_t count, float* y, Isa isa,
            const Workers& workers) {
  constexpr int64_t kSteps = kPanelLines / kStepColumns;
  const Kernels kernels = routines_of<Routines>(isa).choose(matrix);
  workers.for_each(count, [&](int64_t row) {
    const int64_t index = indices[row];
    float* target = y + row * matrix.columns;
    if (index < 0 || index >= matrix.rows) return void(std::fill_n(target, matrix.columns, 0.0f));
    Panel bytes, floats;
    for (int64_t step = 0; step < matrix.steps; step += kSteps) {
      dequantize(matrix, kernels, matrix.data + index / kTileRows * matrix.tile_bytes,
                 {step, smaller(step + kSteps, matrix.steps)}, bytes, floats.lines[0]);
      const int64_t first = step * kStepColumns, length = smaller(kPanelLines, matrix.columns - first);
      for (int64_t i = 0; i < length; ++i) target[first + i] = floats.lines[i][index % kTileRows];
    }
  });
}

}  // namespace abele::matmul::packed
