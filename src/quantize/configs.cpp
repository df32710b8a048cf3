#include "quantize/configs.h"

#include "base/json.h"
#include "base/output_file.h"

namespace anyfp4::core {
namespace {

namespace fs = std::filesystem;

Report excluded(const Selection& selection, Format format) {
  std::set<std::string> names = {"lm_head"};  // which has no tensor if it is tied
  for (const auto& [module, reason] : selection.left) {
    // A reader may match whole names only, and each expert is a module of its own.
    if (!module.ends_with(".experts")) {
      names.insert(module);
    } else {
      names.insert(format == Format::kNvfp4 ? module + "*" : "re:" + module + "($|\\.)");
    }
  }
  return names;
}

Report modelopt_section(const Report& producer, const Report& ignore) {
  const Report weights = {
      {"dynamic", false}, {"num_bits", 4}, {"type", "float"}, {"group_size", 16}};
  return {{"quant_method", "modelopt"},
          {"quant_algo", "W4A16_NVFP4"},
          {"producer", producer},
          {"config_groups", {{"group_0", {{"weights", weights}, {"targets", {"Linear"}}}}}},
          {"ignore", ignore}};
}

Report compressed_tensors_section(const Report& ignore) {
  const Report weights = {{"dynamic", false},
                          {"num_bits", 4},
                          {"type", "float"},
                          {"group_size", 32},
                          {"strategy", "group"},
                          {"symmetric", true},
                          {"scale_dtype", "torch.uint8"}};
  const Report group = {{"format", "mxfp4-pack-quantized"},
                        {"weights", weights},
                        {"input_activations", nullptr},
                        {"targets", {"Linear"}}};
  return {{"quant_method", "compressed-tensors"},
          {"format", "mxfp4-pack-quantized"},
          {"quantization_status", "compressed"},
          {"config_groups", {{"group_0", group}}},
          {"ignore", ignore}};
}

// The text is spliced rather than parsed, which keeps the Infinity that some configs have.
std::string with_section(std::string_view original, const Report& section) {
  const size_t first = original.find('{');
  const size_t last = original.find_last_not_of(" \t\r\n", original.rfind('}') - 1);
  return fmt::format("{}{}\n  \"quantization_config\": {}\n}}\n",
                     original.substr(first, last + 1 - first), last > first ? "," : "",
                     dump(section));
}

bool is_side_file(const fs::directory_entry& entry) {
  static const std::set<fs::path> weights = {".safetensors", ".bin",  ".pt", ".pth",    ".ckpt",
                                             ".gguf",        ".onnx", ".h5", ".msgpack"};
  const std::string name = entry.path().filename();
  return entry.is_regular_file() && !weights.contains(entry.path().extension()) &&
         !name.starts_with('.') && !name.ends_with(".index.json") && name != "config.json" &&
         name != "hf_quant_config.json";
}

// An FP8 source's own declaration stays on record, where no reader looks.
std::string without_declaration(const Config& config) {
  std::string text(MappedFile(config.path()).bytes());
  if (config.find({"quantization_config"}).is_null()) return text;
  for (size_t at = 0; (at = text.find("\"quantization_config\"", at)) != std::string::npos;) {
    text.insert(at + 1, "source_");
  }
  return text;
}

}  // namespace

void write_configs(const Config& config, const fs::path& folder, Format format,
                   const Selection& selection) {
  for (const fs::directory_entry& entry : fs::directory_iterator(config.path().parent_path())) {
    if (!is_side_file(entry)) continue;
    const fs::path copy = folder / entry.path().filename();
    fs::copy_file(entry.path(), copy);
  }
  const Report producer = {{"name", "anyfp4"}, {"version", ANYFP4_VERSION}};
  const Report ignore = excluded(selection, format);
  write_file(folder / "config.json",
             with_section(without_declaration(config), format == Format::kNvfp4
                                                           ? modelopt_section(producer, ignore)
                                                           : compressed_tensors_section(ignore)));
  if (format != Format::kNvfp4) return;
  const Report section = {{"quant_algo", "W4A16_NVFP4"},
                          {"kv_cache_quant_algo", nullptr},
                          {"group_size", 16},
                          {"exclude_modules", ignore}};
  write_file(folder / "hf_quant_config.json",
             dump({{"producer", producer}, {"quantization", section}}, 2) + "\n");
}

}  // namespace anyfp4::core
