// The GPU backend: memory, packing, and launching the steps of a call.

#include "layer/backend.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "cuda/entry_points.h"
#include "cuda/images.h"
#include "cuda/query.h"
#include "cuda/runtime.h"
#include "cuda/sm100/launch.h"
#include "cuda/sm80/launch.h"
#include "cuda/sm90/experts/launch.h"
#include "cuda/sm90/launch.h"
#include "plan/cost.h"
#include "plan/planner.h"

namespace anyfp4::core {
namespace {

// Where each expert has about one tile, its tiles share nothing with their neighbours.
int tiles_in_group(const GemmStep& step, const Kernel& kernel) {
  const int tiles = step.schedule.tile_count;
  const int sharing = step.stage == Stage::kLinear ? tiles : tiles / step.routing.experts;
  return ceil_div(tiles, ceil_div(tiles, std::clamp(sharing, 1, most_tiles_in_group(kernel))));
}

size_t extent(const ByteMatrix& matrix, int64_t rows, int64_t columns) {
  return (rows - 1) * matrix.row_stride + (columns - 1) * matrix.column_stride + 1;
}

class GpuBackend final : public Backend {
 public:
  explicit GpuBackend(int index)
      : index_(index), name_(fmt::format("cuda:{}", index)), device_(query_device(index)) {
    if (device_.capability < 80 || !device_.image_is_built) {
      fail(ANYFP4_DEVICE_ERROR, "{} ({}) is sm_{}, but {}; the device 'cpu' works everywhere",
           name_, device_.name, device_.capability,
           device_.capability < 80 ? "anyfp4 needs sm_80 or later"
                                   : "this build has code only for " ANYFP4_BUILT_IMAGES);
    }
    // Code built for an older GPU lacks the wait that dependent launch relies on.
    const DeviceScope scope(index_);
    has_dependent_launch_ = load(sort_entry()).ptxVersion >= 90;
    load(count_entry());
    // Routing has no layer to load it ahead of a call; see prepare().
    for (const Dtype dtype : {Dtype::kBf16, Dtype::kFp16, Dtype::kFp32}) load(route_entry(dtype));
  }

  const Device& device() const override { return device_; }
  const std::string& name() const override { return name_; }
  int index() const override { return index_; }

  Memory allocate(size_t bytes) const override {
    const DeviceScope scope(index_);
    void* pointer = nullptr;
    check_cuda(cudaMalloc(&pointer, bytes), fmt::format("allocating {} bytes", bytes).c_str());
    return {static_cast<uint8_t*>(pointer), cudaFree};
  }

  void fill(void* to, uint8_t value, size_t bytes) const override {
    const DeviceScope scope(index_);
    check_cuda(cudaMemsetAsync(to, value, bytes, cudaStreamPerThread), "filling memory");
    finish("filling memory");
  }

  void copy(void* to, const void* from, size_t bytes) const override {
    const DeviceScope scope(index_);
    start_copy(to, from, bytes);
    finish("copying");
  }

  // Matrices pass one at a time through a staging buffer, so loading needs little spare memory.
  std::vector<PackReport> pack(std::span<const PackJob> jobs) const override {
    const auto code_bytes = [](const PackJob& job) {
      return extent(job.codes, job.shape.rows, job.shape.columns / 2);
    };
    const auto scale_bytes = [](const PackJob& job) {
      return extent(job.scales, job.shape.rows, job.shape.columns / job.shape.block);
    };
    std::vector<PackReport> reports(jobs.size());
    const size_t report_bytes = reports.size() * sizeof(PackReport);
    size_t staging_bytes = 0;
    for (const PackJob& job : jobs) {
      staging_bytes = std::max(staging_bytes, code_bytes(job) + scale_bytes(job));
    }

    const DeviceScope scope(index_);
    const Memory memory = allocate(report_bytes + staging_bytes);
    auto* report = reinterpret_cast<PackReport*>(memory.get());
    uint8_t* staging = memory.get() + report_bytes;
    start_copy(report, reports.data(), report_bytes);
    for (PackJob job : jobs) {
      start_copy(staging, job.codes.data, code_bytes(job));
      start_copy(staging + code_bytes(job), job.scales.data, scale_bytes(job));
      job.codes.data = staging;
      job.scales.data = staging + code_bytes(job);
      std::array<void*, 2> arguments = {&job, &report};
      check_cuda(cudaLaunchKernel(pack_entry(job.target.layout, job.shape.block),
                                  grid_of(ceil_div(job.shape.rows, kPackThreads / 32), 1),
                                  kPackThreads, arguments.data(), 0, cudaStreamPerThread),
                 "packing weights");
      ++report;
    }
    start_copy(reports.data(), memory.get(), report_bytes);
    finish("packing weights");
    return reports;
  }

  // Kernels are loaded on first use, which can wait for running work. A call must never do that.
  void prepare(const Packed& weights) const override {
    const DeviceScope scope(index_);
    for (const Dtype dtype : {Dtype::kBf16, Dtype::kFp16}) {
      load(input_entry(dtype));
      for (const Partials form : {Partials::kFp32, Partials::kPairedFp32, Partials::kBf16}) {
        load(sum_entry(dtype, form));
      }
      for (const Kernel& kernel : kKernels) {
        if (device_refusal(kernel, weights.layout, device_) != nullptr) continue;
        for (const auto& [entry, shared] : gemm_entries_for(kernel, weights, dtype, device_)) {
          load(entry, shared);
        }
        if (kernel.quantizes()) {
          load(quantize_entry_for(kernel.input, weights.geometry.block, dtype),
               spare_to_quantize(kernel.input, 1));
        }
      }
    }
  }

  void run(const RouteStep& step, const Queue& queue) const override {
    launch(route_entry(step.dtype), step, ceil_div(step.tokens, kRouteTokens),
           dim3(32, kRouteTokens), 0, queue);
  }

  void run(const InputStep& step, const Queue& queue) const override {
    launch(input_entry(step.dtype), step, step.tokens, kInputThreads, 0, queue);
  }

  void run(const QuantizeStep& step, const Queue& queue) const override {
    const int to_a_row =
        std::min(round_up(ceil_div(step.columns, kChunkColumns), 32), kQuantizeThreads);
    const int rows = to_a_row == 32 ? 4 : 1;
    const int blocks = ceil_div(step.rows, rows);
    launch(quantize_entry_for(step.format, step.block, step.dtype), step, blocks,
           dim3(to_a_row, rows), spare_to_quantize(step.format, blocks), queue);
  }

  void run(const SortStep& step, const Queue& queue) const override {
    const int blocks = sort_blocks(step.schedule.slots, step.routing.experts);
    const int work = std::max(step.schedule.slots, step.routing.experts);
    const int threads = std::min(round_up(work, 32), kSortThreads);
    if (blocks > 1) launch(count_entry(), step, blocks, threads, 0, queue);
    launch(sort_entry(), step, blocks, threads, 0, queue);
  }

  void run(const GemmStep& step, const Launch& shape, const Queue& queue) const override {
    const Family family = shape.kernel->family;
    if (family == Family::kExperts) return run_experts({&step, 1}, shape, queue);
    const DeviceScope scope(index_);
    const int tiles = step.schedule.tile_count;
    const int group = tiles_in_group(step, *shape.kernel);
    const void* entry =
        entry_for(*shape.kernel, step.weights, step.dtype, step.stage == Stage::kExpertsDownAndSum);
    const int shared = shared_bytes(shape, step.schedule.tile_tokens) + shape.spare_shared_bytes;
    if (family != Family::kWgmma) {
      return launch(scope, entry, portable_params(step, shape, group),
                    portable_grid(step, shape, group), dim3(32, shape.k_warps, shape.row_warps),
                    shared, queue, shape.k_blocks);
    }
    // Parts of K are added up where the next tile's loads would go, so there is no next tile.
    const int64_t work = shape.row_blocks(step.rows()) * tiles;
    const dim3 grid(shape.k_blocks * shape.k_warps > 1 ? work * shape.k_blocks
                                                       : std::min<int64_t>(work, device_.sm_count));
    scope.bind_context();
    launch(scope, entry, wgmma_params(shape, step, group), grid, dim3(32, shape.threads() / 32),
           shared, queue, shape.k_blocks);
  }

  void run(const GemmStep& up, const GemmStep& down, const Launch& shape,
           const Queue& queue) const override {
    run_experts(std::array{up, down}, shape, queue);
  }

  void run(const SumStep& step, const Queue& queue) const override {
    launch(sum_entry(step.dtype, step.form), step,
           grid_of(step.tokens, ceil_div(step.columns, sum_columns(step.form))), kSumThreads, 0,
           queue);
  }

  void run(const DescribeStep& step, const Queue& queue) const override {
    launch(grouped_kernels(step.format, step.gemm.dtype, device_).describe, step,
           step.gemm.schedule.tile_count, kDescribeThreads, 0, queue);
  }

  void run(const GroupedStep& step, const Queue& queue) const override {
    const GroupedKernels kernels = grouped_kernels(step.format, step.gemm.dtype, device_);
    const DeviceScope scope(index_);
    if (device_.is_twin) {
      const int groups = step.gemm.schedule.tile_count;
      return launch(scope, kernels.gemm, step, grid_of(ceil_div(kStandInBlocks, groups), groups),
                    kStandInThreads, 0, {queue.stream, false});
    }
    scope.bind_context();
    if (const char* failure = kernels.launch(step, device_.sm_count, queue.stream)) {
      fail(ANYFP4_DEVICE_ERROR, "CUTLASS failed while launching a kernel: {}", failure);
    }
  }

  void run(const FinishStep& step, const Queue& queue) const override {
    launch(grouped_kernels(step.format, step.gemm.dtype, device_).finish, step,
           step.gemm.schedule.slots, kFinishThreads, 0, queue);
  }

 private:
  void run_experts(std::span<const GemmStep> steps, const Launch& shape, const Queue& queue) const {
    const GemmStep& first = steps.front();
    const DeviceScope scope(index_);
    scope.bind_context();
    const ExpertsParams params =
        experts_params(shape, steps, tiles_in_group(first, *shape.kernel), device_.sm_count);
    const int64_t jobs = int64_t{first.schedule.tile_count} * params.order.jobs(1);
    launch(scope, entry_for(*shape.kernel, first.weights, first.dtype), params,
           std::min<int64_t>(jobs, device_.sm_count), dim3(32, shape.threads() / 32),
           kLargeSharedBytes, queue);
  }

  static cudaFuncAttributes load(const void* entry) {
    cudaFuncAttributes attributes{};
    check_cuda(cudaFuncGetAttributes(&attributes, entry), "loading a kernel");
    return attributes;
  }

  static void load(const void* entry, int shared_bytes) {
    if (load(entry).maxDynamicSharedSizeBytes == shared_bytes) return;
    check_cuda(
        cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "reserving shared memory");
  }

  // With dependent launch, the blocks would crowd onto the few SMs that the GEMM before them left
  // idle, which costs 1 us. Asking for shared memory that they don't need holds each SM to its
  // share.
  int spare_to_quantize(InputFormat format, int blocks) const {
    const int share = ceil_div(blocks, device_.sm_count);
    return std::max(shared_bytes_to_admit(share, device_) - quantize_shared_bytes(format), 0);
  }

  static void start_copy(void* to, const void* from, size_t bytes) {
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cudaStreamPerThread), "copying");
  }

  static void finish(const char* action) {
    check_cuda(cudaStreamSynchronize(cudaStreamPerThread), action);
  }

  template <typename Params>
  void launch(const void* entry, const Params& params, dim3 grid, dim3 block, size_t shared,
              const Queue& queue) const {
    launch(DeviceScope(index_), entry, params, grid, block, shared, queue);
  }

  template <typename Params>
  void launch(const DeviceScope& /*scope*/, const void* entry, const Params& params, dim3 grid,
              dim3 block, size_t shared, const Queue& queue, unsigned cluster = 1) const {
    std::array<cudaLaunchAttribute, 2> attributes{};
    unsigned count = 0;
    if (has_dependent_launch_ && queue.dependent_launch) {
      attributes[count++] = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                             .val = {.programmaticStreamSerializationAllowed = 1}};
    }
    if (cluster > 1) {
      attributes[count++] = {.id = cudaLaunchAttributeClusterDimension,
                             .val = {.clusterDim = {cluster, 1, 1}}};
    }
    const cudaLaunchConfig_t config{.gridDim = grid,
                                    .blockDim = block,
                                    .dynamicSmemBytes = shared,
                                    .stream = static_cast<cudaStream_t>(queue.stream),
                                    .attrs = attributes.data(),
                                    .numAttrs = count};
    void* argument = const_cast<Params*>(&params);
    check_cuda(cudaLaunchKernelExC(&config, entry, &argument), "launching a kernel");
  }

  int index_;
  std::string name_;
  Device device_;
  bool has_dependent_launch_ = false;
};

}  // namespace

const Backend* gpu_backend(int index) {
  const int count = gpu_count();
  if (count == 0) return nullptr;
  if (index < 0) check_cuda(cudaGetDevice(&index), "finding the current GPU");
  require(index < count, "there is no device cuda:{}; this machine has {}", index, count);

  static std::mutex mutex;
  static std::map<int, GpuBackend> backends;
  const std::scoped_lock lock(mutex);
  return &backends.try_emplace(index, index).first->second;
}

}  // namespace anyfp4::core
