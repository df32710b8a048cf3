// Stands in for Edge-LLM's plugin library, and for the registry of the TensorRT that it links.

#include <NvInferRuntime.h>

#include <map>
#include <string>

namespace {

using namespace nvinfer1;  // NOLINT(google-build-using-namespace)

class StockCreator final : public IPluginCreatorV3One {
 public:
  explicit StockCreator(const char* name) : name_(name) {}

  IPluginV3* createPlugin(const char*, const PluginFieldCollection*,
                          TensorRTPhase) noexcept override {
    return nullptr;
  }
  const PluginFieldCollection* getFieldNames() noexcept override { return nullptr; }
  const char* getPluginName() const noexcept override { return name_; }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return ""; }

 private:
  const char* name_;
};

class Registry final : public IPluginRegistry {
 public:
  // Like TensorRT's, it refuses a second of one name.
  bool registerCreator(IPluginCreatorInterface& creator, const char* space) noexcept override {
    const auto& own = static_cast<IPluginCreatorV3One&>(creator);
    return creators_.emplace(key(own.getPluginName(), own.getPluginVersion(), space), &creator)
        .second;
  }
  bool deregisterCreator(const IPluginCreatorInterface& creator) noexcept override {
    return std::erase_if(creators_, [&](const auto& entry) { return entry.second == &creator; }) >
           0;
  }
  IPluginCreatorInterface* getCreator(const char* name, const char* version,
                                      const char* space) noexcept override {
    const auto found = creators_.find(key(name, version, space));
    return found != creators_.end() ? found->second : nullptr;
  }

  // The shim must call none of the rest.
  void setErrorRecorder(IErrorRecorder*) noexcept override { std::abort(); }
  IErrorRecorder* getErrorRecorder() const noexcept override { std::abort(); }
  bool isParentSearchEnabled() const override { std::abort(); }
  void setParentSearchEnabled(bool) override { std::abort(); }
  PluginLibraryHandle loadLibrary(const char*) noexcept override { std::abort(); }
  void deregisterLibrary(PluginLibraryHandle) noexcept override { std::abort(); }
  IPluginCreatorInterface* const* getAllCreators(int32_t*) const noexcept override { std::abort(); }
  IPluginCreatorInterface* const* getAllCreatorsRecursive(int32_t*) noexcept override {
    std::abort();
  }
  IPluginResource* acquirePluginResource(const char*, IPluginResource*) noexcept override {
    std::abort();
  }
  int32_t releasePluginResource(const char*) noexcept override { std::abort(); }
#if NV_TENSORRT_MAJOR == 10
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  bool registerCreator(IPluginCreator&, const char*) noexcept override { std::abort(); }
  bool deregisterCreator(const IPluginCreator&) noexcept override { std::abort(); }
  IPluginCreator* const* getPluginCreatorList(int32_t*) const noexcept override { std::abort(); }
  IPluginCreator* getPluginCreator(const char*, const char*, const char*) noexcept override {
    std::abort();
  }
#endif

 private:
  static std::string key(const std::string& name, const char* version, const char* space) {
    return name + '/' + version + '/' + space;
  }

  std::map<std::string, IPluginCreatorInterface*> creators_;
};

Registry registry;
StockCreator moe("Nvfp4MoePlugin");
StockCreator attention("AttentionPlugin");
// Edge-LLM registers its plugins as it is loaded.
[[maybe_unused]] const bool registered = registry.registerCreator(moe, "");

}  // namespace

extern "C" IPluginRegistry* getPluginRegistry() noexcept { return &registry; }
extern "C" int32_t getInferLibVersion() noexcept { return NV_TENSORRT_VERSION; }
extern "C" bool initEdgellmPlugins(void*, const char*) {
  registry.registerCreator(attention, "");
  return true;
}
