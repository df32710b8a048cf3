// OpenMP shares out the work. Each output has one writer and one order of summation, so results
// don't depend on the number of threads. Rows between the steps hold values of the call's dtype as
// FP32.

#include <numeric>

#include "cpu/parallel.h"
#include "families/cpu/kernels.h"
#include "families/cpu/panel.h"
#include "layer/sequence.h"

namespace anyfp4::core::cpu {
namespace {

void finish_strip(const GemmStep& step, Dtype dtype, int expert, int first_row, int out_row,
                  StripSums y) {
  const Packed& weights = step.weights;
  const int64_t first = weights.row_index(expert, first_row);
  const float factor = step.weights_on_input ? step.routing.input_weight(step.slot(out_row)) : 1;
  for (int r = 0; r < kStripRows; ++r) {
    const float scale = weights.expert_scales != nullptr ? weights.expert_scales[expert]
                                                         : weights.row_scales[first + r];
    y[r] = y[r] * factor * scale + (weights.bias != nullptr ? weights.bias[first + r] : 0);
  }
  const int up_row = step.gated() ? gated_row(0, true) : 0;
  const int column = step.gated() ? first_row / 2 : first_row;
  const int count = std::min(kStripRows - up_row, step.outputs - column);
  const Dtype stored = step.stage == Stage::kLinear ? dtype : Dtype::kFp32;
  if (step.activates) {
    const Adapter& adapter = step.adapter;
    const int64_t adapted = step.adapter_row(out_row);
    for (int r = 0; r < count && adapted >= 0 && adapter.addend != nullptr; ++r) {
      const int64_t index = adapted * step.rows() + column + r;
      y[r] += load_float(adapter.addend, dtype, index);
      if (step.gated()) y[r + up_row] += load_float(adapter.addend, dtype, index + step.outputs);
    }
    step.activation.visit([&](auto activate) {
      for (int r = 0; r < count; ++r) {
        const int64_t index = int64_t{expert} * step.outputs + column + r;
        const float scale = step.out_scale != nullptr ? step.out_scale[index] : 1;
        const float value = activate(y[r], y[r + up_row]);
        if (adapted >= 0 && adapter.intermediate != nullptr) {
          store_float(adapter.intermediate, dtype, adapted * step.outputs + column + r, value);
        }
        y[r] = round_to(dtype, value * scale);
      }
    });
  }
  for (int r = 0; r < count; ++r) {
    store_float(step.out, stored, out_row * step.out_stride + column + r, y[r]);
  }
}

// A MultiplyStrip for weights that are read in place. Their rows don't lie across SIMD lanes,
// and the engines that have them run on GPUs, so this is a plain loop.
void multiply_in_place(const Packed& weights, int expert, int first_row, int inputs,
                       std::span<const float* const> x, StripSums* sums) {
  using L = BlackwellLayout;
  constexpr int kBlock = 16;
  const Geometry geometry{weights.geometry.rows, weights.geometry.columns, kBlock};
  std::fill_n(sums, x.size(), StripSums{});
  for (int r = 0; r < kStripRows; ++r) {
    const int row = weights.stored_row<L>(first_row + r);
    for (int first = 0; first < inputs; first += kBlock) {
      std::array<float, kBlock> codes{};
      for (int i = 0; i < kBlock; ++i) {
        codes[i] = e2m1_value(L::code(weights.expert_data(expert), geometry, row, first + i));
      }
      const float scale = stored_scale_value(
          weights.scale_code, *weights.block_scale<L>(geometry, expert, row, first / kBlock));
      for (size_t token = 0; token < x.size(); ++token) {
        sums[token][r] +=
            scale * std::inner_product(codes.begin(), codes.end(), x[token] + first, 0.0F);
      }
    }
  }
}

void run_strips(const GemmStep& step, const Problem& problem, const TokenTile& tile, int first_row,
                int end_row) {
  // Repeats of the last token fill its group, so that every token is summed in one order.
  static_assert(kKernel.tokens % kMostTokens == 0);
  const int count = problem.batch_invariant ? round_up(tile.count, kMostTokens) : tile.count;
  std::array<const float*, kKernel.tokens> x{};
  for (int token = 0; token < count; ++token) {
    const int row = step.x_row(tile.first + std::min(token, tile.count - 1));
    x[token] = static_cast<const float*>(step.x) + row * step.x_stride;
  }
  std::array<StripSums, kKernel.tokens> sums{};
  const MultiplyStrip multiply =
      step.weights.layout == Layout::kPanel ? strip_kernels().front() : multiply_in_place;
  for (int row = first_row; row < end_row; row += kStripRows) {
    multiply(step.weights, tile.expert, row, step.inputs, std::span(x).first(count), sums.data());
    for (int token = 0; token < tile.count; ++token) {
      finish_strip(step, problem.dtype, tile.expert, row, tile.first + token, sums[token]);
    }
  }
}

void copy_input(const InputStep& step) {
#pragma omp parallel for if (int64_t{step.tokens} * step.columns > kParallelWork)
  for (int64_t token = 0; token < step.tokens; ++token) {
    float* out = static_cast<float*>(step.out) + token * step.columns;
    for (int column = 0; column < step.columns; ++column) {
      const float x = load_float(step.x, step.dtype, token * step.x_stride + column);
      out[column] = step.scale != nullptr ? round_to(step.dtype, x * step.scale[column]) : x;
    }
  }
}

void sort(const SortStep& step) {
  const Schedule& schedule = step.schedule;
  std::fill_n(step.counters, step.routing.experts, 0);
  for (int slot = 0; slot < schedule.slots; ++slot) {
    if (const int expert = step.routing.expert_of(slot); expert >= 0) ++step.counters[expert];
  }
  // Each counter becomes its expert's first row.
  Tally tally;
  for (int expert = 0; expert < step.routing.experts; ++expert) {
    const int count = std::exchange(step.counters[expert], tally.rows);
    schedule.cut({expert, tally.rows, count}, schedule.tiles + tally.tiles);
    tally.tiles += schedule.tiles_for(count);
    tally.rows += count;
  }
  *schedule.tally = tally;
  std::fill(schedule.tiles + tally.tiles, schedule.tiles + schedule.tile_count, TokenTile{});
  for (int slot = 0; slot < schedule.slots; ++slot) {
    const int expert = step.routing.expert_of(slot);
    const int row = expert >= 0 ? step.counters[expert]++ : -1;
    schedule.row_of_slot[slot] = row;
    if (row >= 0) schedule.slot_of_row[row] = slot;
  }
}

void multiply(const GemmStep& step, const Launch& launch, const Problem& problem) {
  const int rows = launch.rows();
  const int64_t row_blocks = ceil_div(step.rows(), rows);
  const int64_t tasks = row_blocks * step.schedule.tile_count;
  const double work = 1.0 * step.rows() * step.inputs * step.schedule.slots;
#pragma omp parallel for schedule(dynamic) if (work > kParallelWork)
  for (int64_t task = 0; task < tasks; ++task) {
    const TokenTile tile = step.tile(static_cast<int>(task / row_blocks));
    const int first_row = static_cast<int>(task % row_blocks) * rows;
    if (tile.count > 0)
      run_strips(step, problem, tile, first_row, std::min(first_row + rows, step.rows()));
  }
}

void sum(const SumStep& step) {
  constexpr int kColumns = 256;
  const Routing& routing = step.routing;
#pragma omp parallel for if (int64_t{step.tokens} * step.columns > kParallelWork)
  for (int token = 0; token < step.tokens; ++token) {
    for (int first = 0; first < step.columns; first += kColumns) {
      const int count = std::min(kColumns, step.columns - first);
      std::array<float, kColumns> total{};
      for (int slot = token * routing.top_k; slot < (token + 1) * routing.top_k; ++slot) {
        const int64_t row = step.row(slot);
        if (row < 0) continue;
        const float weight = routing.output_weight(slot, step.weighted, step.scale);
        const float* partial =
            static_cast<const float*>(step.partials) + row * step.columns + first;
        for (int i = 0; i < count; ++i) total[i] += weight * partial[i];
      }
      for (int i = 0; i < count; ++i) {
        store_float(step.out, step.dtype, token * step.out_stride + first + i, total[i]);
      }
    }
  }
}

class CpuLauncher final : public Launcher {
 public:
  void prepare(const Kernel& /*kernel*/, const Packed& /*weights*/, Dtype /*dtype*/,
               const Backend& /*backend*/) const override {
    strip_kernels();  // Its first use allocates.
  }

  void run(const Work& work, const Plan& plan) const override {
    const Sequence steps(work, plan, workspace_of(work.problem));
    copy_input(*steps.input);
    if (steps.sort) sort(*steps.sort);
    multiply(steps.first, plan.first, work.problem);
    if (!work.problem.is_moe()) return;
    multiply(steps.down, plan.down, work.problem);
    sum(steps.sum);
  }
};

}  // namespace

const Launcher& launcher() {
  static const CpuLauncher instance;
  return instance;
}

}  // namespace anyfp4::core::cpu
