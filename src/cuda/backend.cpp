// The GPU backend: memory, packing, routing and loading kernels.

#include "layer/backend.h"

#include <map>
#include <mutex>

#include "cuda/block_router.h"
#include "cuda/entry_points.h"
#include "cuda/query.h"
#include "cuda/staging.h"
#include "cuda/stream.h"

namespace anyfp4::core {
namespace {

cudaFuncAttributes attributes_of(const void* entry) {
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, entry), "loading a kernel");
  return attributes;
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
    has_dependent_launch_ = attributes_of(sort_entry()).ptxVersion >= 90;
    // That loads a kernel, and these passes belong to no one family.
    attributes_of(count_entry());
    attributes_of(short_sort_entry());
    attributes_of(clear_entry());
    attributes_of(block_route_entry());
    attributes_of(route_entry(Dtype::kFp32));
    for (const Dtype dtype : {Dtype::kBf16, Dtype::kFp16}) {
      attributes_of(logits_entry(dtype));
      attributes_of(route_entry(dtype));
      attributes_of(input_entry(dtype));
      for (const Partials form : {Partials::kFp32, Partials::kPairedFp32, Partials::kBf16}) {
        for (const int top_k : kSumBatches) attributes_of(sum_entry(dtype, form, top_k));
      }
    }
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
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cudaStreamPerThread), "copying");
    finish("copying");
  }

  std::vector<PackReport> pack(std::span<const PackJob> jobs) const override {
    const DeviceScope scope(index_);
    return pack_on_gpu(jobs, *this);
  }

  void unpack(std::span<const UnpackJob> jobs) const override {
    const DeviceScope scope(index_);
    unpack_on_gpu(jobs, *this);
  }

  void find_logits(const LogitsStep& step, const Queue& queue) const override {
    Stream(*this, queue)
        .launch(
            logits_entry(step.dtype), step,
            grid_of(ceil_div(step.experts, kLogitsExperts), ceil_div(step.tokens, kLogitsTokens)),
            dim3(32, kLogitsWarps));
  }

  void route(const RouteStep& step, const Queue& queue) const override {
    const Stream stream(*this, queue);
    // A block is done sooner than a warp, but does more work. So only one wave of them pays.
    if (block_can_route(step) && step.tokens <= 2 * device_.sm_count) {
      return stream.launch(block_route_entry(), step, step.tokens, dim3(32, kRouteWarps));
    }
    stream.launch(route_entry(step.dtype), step, ceil_div(step.tokens, kRouteTokens),
                  dim3(32, kRouteTokens));
  }

  void load(const void* entry, int shared_bytes) const override {
    const DeviceScope scope(index_);
    if (attributes_of(entry).maxDynamicSharedSizeBytes == shared_bytes) return;
    check_cuda(
        cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "reserving shared memory");
  }

  bool has_dependent_launch() const override { return has_dependent_launch_; }

 private:
  static void finish(const char* action) {
    check_cuda(cudaStreamSynchronize(cudaStreamPerThread), action);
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
