// CUDA graphs, and the kernels that measure a GPU's ceilings.
#pragma once

#include <functional>
#include <memory>

#include "cuda/runtime.h"

namespace anyfp4::core {

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

inline Owned<cudaStream_t> make_stream() {
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
  return {stream, cudaStreamDestroy};
}

class Graph {
 public:
  explicit Graph(const std::function<void(void* stream)>& work) {
    // In global mode an allocation or a wait anywhere in the process fails the capture.
    check_cuda(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeGlobal), "capturing");
    cudaGraph_t captured = nullptr;
    try {
      work(stream_.get());
    } catch (...) {
      if (cudaStreamEndCapture(stream_.get(), &captured) == cudaSuccess) cudaGraphDestroy(captured);
      throw;
    }
    check_cuda(cudaStreamEndCapture(stream_.get(), &captured), "capturing");
    const Owned<cudaGraph_t> graph(captured, cudaGraphDestroy);
    cudaGraphExec_t executable = nullptr;
    check_cuda(cudaGraphInstantiate(&executable, captured), "instantiating a graph");
    executable_.reset(executable);
  }

  void replay() const {
    launch();
    check_cuda(cudaStreamSynchronize(stream_.get()), "replaying a graph");
  }

  // An untimed replay goes first, to keep the GPU busy while the host enqueues the timed one.
  double replay_us() const {
    launch();
    check_cuda(cudaEventRecord(start_.get(), stream_.get()), "timing");
    launch();
    check_cuda(cudaEventRecord(end_.get(), stream_.get()), "timing");
    check_cuda(cudaEventSynchronize(end_.get()), "replaying a graph");
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, start_.get(), end_.get()), "timing");
    return 1e3 * milliseconds;
  }

 private:
  static Owned<cudaEvent_t> make_event() {
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreate(&event), "making an event");
    return {event, cudaEventDestroy};
  }

  void launch() const {
    check_cuda(cudaGraphLaunch(executable_.get(), stream_.get()), "launching a graph");
  }

  Owned<cudaStream_t> stream_ = make_stream();
  Owned<cudaEvent_t> start_ = make_event();
  Owned<cudaEvent_t> end_ = make_event();
  Owned<cudaGraphExec_t> executable_{nullptr, cudaGraphExecDestroy};
};

// Reads `bytes` once. Each kernel may overwrite the first word of `memory`.
void launch_read(void* memory, int64_t bytes, int sm_count, void* stream);

// Runs nothing but BF16 mma.sync, and returns how many FLOPs.
double launch_mma(void* memory, int sm_count, void* stream);

// Likewise for wgmma, in BF16 or FP8. Only in builds for SM90.
double launch_wgmma(void* memory, int sm_count, bool fp8, void* stream);

}  // namespace anyfp4::core
