// libFuzzer's target. ANYFP4_READER names the reader, which may refuse its input but do no worse.
// An input is one file or several, with a line of "---" between them.

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <map>

#include "checkpoint/checkpoint.h"
#include "layer/layer.h"
#include "model/plan.h"
#include "plan/planner.h"
#include "plan/profile.h"

namespace anyfp4::core {
namespace {

namespace fs = std::filesystem;

// Takes the next file off the input.
std::string_view take(std::string_view& input) {
  constexpr std::string_view kBetween = "\n---\n";
  const std::string_view file = input.substr(0, input.find(kBetween));
  input.remove_prefix(std::min(input.size(), file.size() + kBetween.size()));
  return file;
}

void put(const fs::path& path, std::string_view bytes) {
  fs::remove(path);
  if (!bytes.empty()) std::ofstream(path, std::ios::binary) << bytes;
}

// A shard, a config and an index. A shard that is bare JSON gets its length and some data, which
// mutations would rarely keep right.
void read_safetensors(const fs::path& folder, std::string_view input) {
  std::string shard(take(input));
  if (shard.starts_with('{')) {
    const uint64_t size = shard.size();
    shard.insert(0, reinterpret_cast<const char*>(&size), sizeof(size));
    shard.append(16384, '\x38');
  }
  put(folder / "model.safetensors", shard);
  put(folder / "config.json", take(input));
  put(folder / "model.safetensors.index.json", input);
  const Checkpoint checkpoint(folder);
  dump(checkpoint.contents());
  for (const LayerInfo& layer : checkpoint.layers()) {
    if (!layer.is_fp4()) continue;
    const LayerSpec spec =
        layer.is_moe() ? checkpoint.moe(layer.name) : checkpoint.linear({&layer.name, 1});
    checkpoint.load([&] { return Layer(spec, find_backend("cpu")); });
  }
}

// config.json and hf_quant_config.json.
void read_configs(const fs::path& folder, std::string_view input) {
  put(folder / "config.json", take(input));
  put(folder / "hf_quant_config.json", input);
  static const Device device = describe_device("sm_120");
  dump(plan_model(folder, device, {}));
}

void read_saved_profile(const fs::path& /*folder*/, std::string_view input) {
  static const Device untuned = describe_device("sm_120");
  const fs::path path = profile_path(key_of(untuned));
  put(path, input);
  Device device;
  try {
    device = with_profile(untuned, read_profile_file(path));
  } catch (const std::exception&) {
    return;  // with_saved_profile() passes over it too.
  }
  const WeightShape shape{Format::kNvfp4, 16, 4096, 4096};
  Problem problem{.first = shape, .precision = Precision::kA4};
  problem.layout = default_layout(problem, device);
  for (const int64_t tokens : {1, 4096}) {
    problem.tokens = tokens;
    select_plan(problem, device);
  }
}

}  // namespace
}  // namespace anyfp4::core

// NOLINTBEGIN(concurrency-mt-unsafe,readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  namespace core = anyfp4::core;
  static const auto read =
      std::map<std::string, decltype(&core::read_configs)>{{"safetensors", core::read_safetensors},
                                                           {"config", core::read_configs},
                                                           {"profile", core::read_saved_profile}}
          .at(std::getenv("ANYFP4_READER"));
  static const std::filesystem::path folder = std::getenv("ANYFP4_CACHE_DIR");
  try {
    read(folder, {reinterpret_cast<const char*>(data), size});
  } catch (const core::Error& error) {
    if (error.status() == ANYFP4_INTERNAL_ERROR) throw;
  }
  return 0;
}
// NOLINTEND(concurrency-mt-unsafe,readability-identifier-naming)
