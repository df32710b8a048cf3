// The library's entry points: TensorRT's two, and Edge-LLM's.

#include <dlfcn.h>

#include "base/environment.h"
#include "base/error.h"
#include "plugin/creator.h"
#include "plugin/errors.h"

using namespace anyfp4::tensorrt;  // NOLINT(google-build-using-namespace)
using anyfp4::core::require;

extern "C" ANYFP4_API void setLoggerFinder(nvinfer1::ILoggerFinder* finder) {
  logger = finder != nullptr ? finder->findLogger() : nullptr;
}

// In a namespace of our own, they can stand beside Edge-LLM's.
extern "C" ANYFP4_API nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  static Creator linear(linear_kind(), "anyfp4");
  static Creator moe(moe_kind(), "anyfp4");
  static Creator geforce_moe(geforce_moe_kind(), "anyfp4");
  static const std::array<nvinfer1::IPluginCreatorInterface*, 3> creators = {&linear, &moe,
                                                                             &geforce_moe};
  count = creators.size();
  return creators.data();
}

// The shim. Edge-LLM opens one plugin library and calls this. It opens Edge-LLM's own in turn, and
// then puts our MoE plugins in the place of that one's, since the registry refuses a second.
extern "C" ANYFP4_API bool initEdgellmPlugins(void* edge_logger, const char* space) {
  logger = static_cast<nvinfer1::ILogger*>(edge_logger);
  const auto replace = [&] {
    const std::string path = anyfp4::core::environment("ANYFP4_EDGELLM_PLUGIN");
    require(!path.empty(), "set ANYFP4_EDGELLM_PLUGIN to libNvInfer_edgellm_plugin.so's path");
    // Edge-LLM's runtime looks up more of its symbols, and engines outlive any handle.
    void* stock = dlopen(path.c_str(), RTLD_LAZY | RTLD_GLOBAL | RTLD_NODELETE);
    if (stock == nullptr) require(false, "{}", dlerror());  // NOLINT(concurrency-mt-unsafe)

    // TensorRT is found through that library, so ours needs only its headers.
    auto* init =
        reinterpret_cast<decltype(&initEdgellmPlugins)>(dlsym(stock, "initEdgellmPlugins"));
    auto* find_registry =
        reinterpret_cast<decltype(&getPluginRegistry)>(dlsym(stock, "getPluginRegistry"));
    auto* find_version =
        reinterpret_cast<decltype(&getInferLibVersion)>(dlsym(stock, "getInferLibVersion"));
    require(init != nullptr && find_registry != nullptr && find_version != nullptr,
            "{} is not Edge-LLM's plugin library", path);
    // The registry's virtual functions differ from one major version to the next.
    require(find_version() / 10000 == NV_TENSORRT_MAJOR,
            "this library was built for TensorRT {}, but Edge-LLM uses {}", NV_TENSORRT_MAJOR,
            find_version() / 10000);
    require(init(edge_logger, space), "{} failed to start", path);

    static Creator moe(moe_kind(), "");
    static Creator geforce_moe(geforce_moe_kind(), "");
    nvinfer1::IPluginRegistry& registry = *find_registry();
    for (Creator* ours : {&moe, &geforce_moe}) {
      const char* name = ours->getPluginName();
      if (const auto* old = registry.getCreator(name, ours->getPluginVersion(), "")) {
        registry.deregisterCreator(*old);
      }
      require(registry.registerCreator(*ours, ""), "TensorRT refused {}", name);
    }
  };
  return logging("the Edge-LLM shim", replace) == 0;
}
