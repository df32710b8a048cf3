// A C++ wrapper of the C API: handles that own, and exceptions for statuses.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "anyfp4/anyfp4.h"

namespace anyfp4 {

class Error : public std::runtime_error {
 public:
  Error(anyfp4_status status, const char* message) : std::runtime_error(message), status_(status) {}
  anyfp4_status status() const { return status_; }

 private:
  anyfp4_status status_;
};

// One of the C API's structs, with its size set and every other field at its default.
template <typename Struct>
struct Sized : Struct {
  Sized() : Struct{} { this->size = sizeof(Struct); }
};

using Weight = Sized<anyfp4_weight>;
using InPlaceShape = Sized<anyfp4_in_place_shape>;
using InPlaceWeight = Sized<anyfp4_in_place_weight>;
using LayerOptions = Sized<anyfp4_layer_options>;
using MoeOptions = Sized<anyfp4_moe_options>;
using PlanOptions = Sized<anyfp4_plan_options>;
using LayerInfo = Sized<anyfp4_layer_info>;
using Storage = Sized<anyfp4_storage>;
using WeightInfo = Sized<anyfp4_weight_info>;
using WeightArrays = Sized<anyfp4_weight_arrays>;
using Call = Sized<anyfp4_call>;
using LogitsCall = Sized<anyfp4_logits_call>;
using RouteCall = Sized<anyfp4_route_call>;

namespace detail {

inline void check(anyfp4_status status) {
  if (status != ANYFP4_OK) throw Error(status, anyfp4_last_error());
}

// Calls a function of the C API whose last parameter is its result.
template <typename Result, typename Function, typename... Args>
Result result_of(Function function, Args... args) {
  Result result{};
  check(function(args..., &result));
  return result;
}

}  // namespace detail

class Layer {
 public:
  // Takes ownership.
  explicit Layer(anyfp4_layer* handle) : handle_(handle, anyfp4_layer_destroy) {}

  // The weights are fused along N.
  static Layer linear(const std::vector<Weight>& weights, const LayerOptions& options = {}) {
    std::vector<const anyfp4_weight*> pointers;
    pointers.reserve(weights.size());
    for (const Weight& weight : weights) pointers.push_back(&weight);
    return Layer(detail::result_of<anyfp4_layer*>(anyfp4_linear_create, pointers.data(),
                                                  pointers.size(), &options));
  }

  // In these two, `gate` is null for an ungated activation.
  static Layer activated(const Weight* gate, const Weight& up, const MoeOptions& activation = {},
                         const LayerOptions& options = {}) {
    return Layer(detail::result_of<anyfp4_layer*>(anyfp4_activated_create, gate, &up, &activation,
                                                  &options));
  }

  static Layer moe(const Weight* gate, const Weight& up, const Weight& down,
                   const MoeOptions& moe_options = {}, const LayerOptions& options = {}) {
    return Layer(detail::result_of<anyfp4_layer*>(anyfp4_moe_create, gate, &up, &down, &moe_options,
                                                  &options));
  }

  static Layer in_place(const InPlaceShape& shape, const MoeOptions& moe_options = {},
                        const LayerOptions& options = {}) {
    return Layer(
        detail::result_of<anyfp4_layer*>(anyfp4_in_place_create, &shape, &moe_options, &options));
  }

  LayerInfo info() const { return detail::result_of<LayerInfo>(anyfp4_layer_get_info, handle()); }

  MoeOptions moe_options() const {
    return detail::result_of<MoeOptions>(anyfp4_layer_get_moe_options, handle());
  }

  Storage storage(size_t index) const {
    return detail::result_of<Storage>(anyfp4_layer_get_storage, handle(), index);
  }

  // On copies of its storage or, with none, on the same arrays as they are now.
  Layer rebound(const std::vector<void*>& arrays = {}) const {
    return Layer(detail::result_of<anyfp4_layer*>(anyfp4_layer_rebind, handle(), arrays.data(),
                                                  arrays.size()));
  }

  WeightInfo weight_info(size_t index) const {
    return detail::result_of<WeightInfo>(anyfp4_layer_get_weight_info, handle(), index);
  }

  void unpack(size_t index, const WeightArrays& arrays) const {
    detail::check(anyfp4_layer_unpack(handle(), index, &arrays));
  }

  size_t workspace_bytes(int64_t tokens, int64_t top_k = 1) const {
    return detail::result_of<size_t>(anyfp4_layer_workspace_bytes, handle(), tokens, top_k);
  }

  size_t call_workspace_bytes(const Call& call) const {
    return detail::result_of<size_t>(anyfp4_layer_call_workspace_bytes, handle(), &call);
  }

  void run(const Call& call) const { detail::check(anyfp4_layer_run(handle(), &call)); }

  // As JSON.
  std::string plan(const Call& call) const {
    return detail::result_of<const char*>(anyfp4_layer_plan, handle(), &call);
  }

  const anyfp4_layer* handle() const { return handle_.get(); }

 private:
  std::unique_ptr<anyfp4_layer, void (*)(anyfp4_layer*)> handle_;
};

inline void router_logits(const LogitsCall& call) { detail::check(anyfp4_router_logits(&call)); }
inline void route(const RouteCall& call) { detail::check(anyfp4_route(&call)); }

class Checkpoint {
 public:
  explicit Checkpoint(const std::string& folder)
      : handle_(detail::result_of<anyfp4_checkpoint*>(anyfp4_checkpoint_open, folder.c_str()),
                anyfp4_checkpoint_close) {}

  // As JSON.
  std::string describe() const {
    return detail::result_of<const char*>(anyfp4_checkpoint_describe, handle());
  }

  // The modules are fused along N.
  Layer linear(const std::vector<std::string>& names, const LayerOptions& options = {}) const {
    std::vector<const char*> pointers;
    pointers.reserve(names.size());
    for (const std::string& name : names) pointers.push_back(name.c_str());
    return Layer(detail::result_of<anyfp4_layer*>(anyfp4_checkpoint_linear, handle(),
                                                  pointers.data(), pointers.size(), &options));
  }

  Layer moe(const std::string& name, const LayerOptions& options = {}) const {
    return Layer(
        detail::result_of<anyfp4_layer*>(anyfp4_checkpoint_moe, handle(), name.c_str(), &options));
  }

  // As JSON.
  std::string contents() const {
    return detail::result_of<const char*>(anyfp4_checkpoint_contents, handle());
  }

  // Its floats are valid until this thread's next call into the library.
  Weight weight(const std::string& name) const {
    return detail::result_of<Weight>(anyfp4_checkpoint_weight, handle(), name.c_str());
  }

  void dequantize(const std::string& name, anyfp4_dtype dtype, void* out) const {
    detail::check(anyfp4_checkpoint_dequantize(handle(), name.c_str(), dtype, out));
  }

  const anyfp4_checkpoint* handle() const { return handle_.get(); }

 private:
  std::unique_ptr<anyfp4_checkpoint, void (*)(anyfp4_checkpoint*)> handle_;
};

// As JSON.
inline std::string list_tensors(const std::string& folder) {
  return detail::result_of<const char*>(anyfp4_list_tensors, folder.c_str());
}

// As JSON.
inline std::string describe_declaration(const std::string& config, const std::string& module) {
  return detail::result_of<const char*>(anyfp4_describe_declaration, config.c_str(),
                                        module.c_str());
}

// As JSON.
inline std::string plan_model(const std::string& folder, const PlanOptions& options = {}) {
  return detail::result_of<const char*>(anyfp4_plan_model, folder.c_str(), &options);
}

}  // namespace anyfp4
