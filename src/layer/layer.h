// A linear or MoE layer, packed on a device.
#pragma once

#include <optional>
#include <string_view>

#include "layer/arrays.h"
#include "layer/in_place.h"
#include "layer/launcher.h"
#include "layer/storage.h"
#include "plan/planner.h"

namespace anyfp4::core {

struct Call {
  int64_t tokens = 0;
  Dtype dtype = Dtype::kBf16;
  const void* x = nullptr;
  int64_t x_stride = 0;  // 0 means contiguous
  void* out = nullptr;
  int64_t out_stride = 0;
  Routing routing;  // of the routed experts; the layer fills in `experts` and `shared`
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
  Queue queue;
  std::string_view kernel;              // empty lets the planner choose
  std::optional<InPlaceWeight> weight;  // for a layer that reads its weights in place
  std::optional<InPlaceWeight> down_weight;
  std::optional<RouteStep> route;  // comes first; its outputs are the arrays of `routing`
  Adapter adapter;
};

// Whether making a layer may wait for the device's native kernels to be checked.
enum class Admission { kIfUseful, kNever };

class Layer {
 public:
  // With a layout, it admits nothing.
  Layer(const LayerSpec& spec, const Backend& backend, std::optional<Layout> layout = {},
        const Allocator& allocate = {});
  Layer(const InPlaceSpec& spec, const Backend& backend,
        Admission admission = Admission::kIfUseful);

  // The same layer on other copies of its arrays or, with none, on the same ones as they are now.
  Layer rebound(std::span<void* const> arrays) const;

  const Backend& backend() const { return *backend_; }
  const Device& device() const { return *device_; }  // as tuned when the layer was made
  int64_t inputs() const { return problem_.first.columns; }
  int64_t outputs() const { return problem_.outputs(); }
  const MoeOptions& moe_options() const { return moe_; }
  size_t workspace_limit() const { return workspace_limit_ != SIZE_MAX ? workspace_limit_ : 0; }
  const Storage& storage() const { return storage_; }  // empty if it reads its weights in place
  size_t packed_bytes() const { return storage_.bytes(); }

  Problem problem(int64_t tokens, int64_t top_k, Dtype dtype) const;
  size_t workspace_bytes(int64_t tokens, int64_t top_k) const;

  // A call that would need more workspace than the limit runs in equal pieces. This is the first.
  Problem piece(const Call& call) const;
  Plan plan(const Call& call) const { return plan_for(piece(call), call.kernel); }
  size_t workspace_bytes(const Call& call) const;
  void run(const Call& call) const;
  void run(const Call& call, const Plan& plan) const { run_in_pieces(call, piece(call), plan); }

 private:
  Layer(const Backend& backend, const MoeOptions& moe, size_t workspace_limit);

  void adopt(Storage storage);
  void prepare() const;
  void seek_native_kernels();
  Plan plan_for(const Problem& piece, std::string_view kernel) const;
  size_t used_bytes(const Problem& piece, const Plan& plan) const;
  void run_in_pieces(const Call& call, const Problem& piece, const Plan& plan) const;
  void validate_weights(const Call& call) const;
  void validate_arrays(const Call& call, size_t workspace_bytes) const;
  void validate_adapter(const Call& call, std::span<const Extent> others) const;
  RouteStep checked_route(const Call& call, RouteStep route) const;
  Work work_of(const Call& call) const;

  const Backend* backend_;
  std::shared_ptr<const Device> device_;
  MoeOptions moe_;
  size_t workspace_limit_;
  Storage storage_;
  Projection first_;
  Projection down_;
  Problem problem_;
};

}  // namespace anyfp4::core
