#include "int4_matmul/multiply.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "simd/vector.h"

namespace abele::int4 {
namespace {

// Up to these numbers of rows, multiplying straight from the codes is cheaper than decompressing them.
constexpr int64_t kMaxDotRows = 12;
constexpr int64_t kMaxAxpyRows = 4;

// In multiplications for one row; about 10 microseconds with AVX2.
constexpr double kMinWorkPerThread = 300'000;

// Spare tasks let the others take over from a thread that starts late.
constexpr int64_t kTasksPerWorker = 8;

// Splitting the rows makes each task decompress the same weights, so it must have enough of them.
constexpr int64_t kMinRowsPerTask = 96;

const Routines& routines_of([[maybe_unused]] Isa isa) {
#ifdef ABELE_X86
  if (isa == Isa::kAvx512) return kAvx512Routines;
  if (isa == Isa::kAvx2) return kAvx2Routines;
#endif
  return kPortableRoutines;
}

// Up to `most` nearly equal parts of [0, size), each starting at a multiple of `alignment`.
class Split {
 public:
  Split(int64_t size, int64_t alignment, int64_t most)
      : size_(size),
        alignment_(alignment),
        units_(divide_up(size, alignment)),
        count_(std::clamp<int64_t>(most, 1, units_)) {}

  int64_t count() const { return count_; }
  Range operator[](int64_t part) const { return {start(part), start(part + 1)}; }

 private:
  int64_t start(int64_t part) const { return std::min(size_, units_ * part / count_ * alignment_); }

  int64_t size_, alignment_, units_, count_;
};

int64_t task_count(const Workers& workers) {
  return workers.count() == 1 ? 1 : workers.count() * kTasksPerWorker;
}

void multiply_by_dot(const Product& product, const Routines& routines, const Workers& workers) {
  struct alignas(kCacheLine) Line {
    float values[kCacheLine / sizeof(float)];
  };
  const int64_t chunks = product.rows * divide_up(product.depth, kCodesPerLane * routines.lanes);
  const int64_t bytes = chunks * (kCodesPerLane + 1) * routines.lanes * sizeof(float);
  const std::unique_ptr<Line[]> storage(new Line[divide_up(bytes, kCacheLine)]);
  float* prepared = reinterpret_cast<float*>(storage.get());
  routines.prepare_dot(product, prepared);

  const Split columns(product.width, kDotAlignment, task_count(workers));
  workers.for_each(columns.count(), [&](int64_t task) { routines.dot(product, prepared, columns[task]); });
}

void multiply_by_axpy(const Product& product, const Routines& routines, const Workers& workers) {
  // One task a worker: narrower strips would waste most of each cache line of scales.
  const Split columns(product.width, kCodesPerLane * routines.lanes, workers.count());
  workers.for_each(columns.count(), [&](int64_t task) { routines.axpy(product, columns[task]); });
}

void multiply_by_blocks(const Product& product, const Routines& routines, const Workers& workers) {
  const int64_t tasks = task_count(workers);
  const Split columns(product.width, product.transposed ? kTransposedBlockWidth : kUntransposedBlockWidth,
                      tasks);
  const Split rows(product.rows, kRowAlignment,
                   std::min(divide_up(tasks, columns.count()), product.rows / kMinRowsPerTask));
  workers.for_each(rows.count() * columns.count(), [&](int64_t task) {
    routines.blocked(product, rows[task / columns.count()], columns[task % columns.count()]);
  });
}

bool is_streamable(const Product& product) {
  const int64_t group_size = product.weights.group_size;
  return group_size % kCodesPerLane == 0 && group_size >= kMinStreamedGroupSize &&
         product.rows <= (product.transposed ? kMaxDotRows : kMaxAxpyRows);
}

bool all_finite(const float* values, int64_t count) {
  int not_finite = 0;  // No early exit, so that the loop is vectorised.
  for (int64_t i = 0; i < count; ++i) not_finite |= !std::isfinite(values[i]);
  return not_finite == 0;
}

}  // namespace

int64_t useful_workers(const Product& product, int64_t count) {
  // Decompressing a weight costs about as much as multiplying by it.
  const double work = (product.rows + 1) / 2.0 * product.depth * product.width * count;
  return static_cast<int64_t>(std::min(work / kMinWorkPerThread, 1e6));
}

void multiply(const Product& product, Isa isa, const Workers& available) {
  const int64_t outputs = product.rows * product.width;
  if (outputs == 0 || product.depth == 0) {
    std::fill_n(product.y, outputs, 0.0f);
    return;
  }
  const Routines& routines = routines_of(isa);
  const Workers workers = available.at_most(useful_workers(product, 1));
  if (is_streamable(product)) {
    (product.transposed ? multiply_by_dot : multiply_by_axpy)(product, routines, workers);
    // With the bias factored out, an infinite input can give NaN where the definition gives infinity,
    // and a huge one can overflow early. Neither leaves a finite result.
    if (all_finite(product.y, outputs)) return;
  }
  multiply_by_blocks(product, routines, workers);
}

}  // namespace abele::int4
