#include "quantize/quantize.h"

#include <cstring>

#include "format/numbers.h"
#include "quantize/configs.h"
#include "quantize/output_folder.h"
#include "quantize/shard_writer.h"

namespace anyfp4::core {
namespace {

namespace fs = std::filesystem;

struct Names {
  Names(const Target& target, Format format) {
    const std::string prefix = target.name + (target.stacked ? "_" : ".");
    codes = target.stacked ? target.name
                           : prefix + (format == Format::kNvfp4 ? "weight" : "weight_packed");
    scales = prefix + "weight_scale";
    global_scale = prefix + "weight_scale_2";
    bias = prefix + "bias";
  }

  std::string codes;
  std::string scales;
  std::string global_scale;
  std::string bias;
};

std::vector<uint8_t> transposed(const std::vector<uint8_t>& bytes, int64_t rows) {
  const int64_t columns = std::ssize(bytes) / rows;
  std::vector<uint8_t> result(bytes.size());
  for (int64_t i = 0; i < std::ssize(bytes); ++i)
    result[i % columns * rows + i / columns] = bytes[i];
  return result;
}

class ModelWriter {
 public:
  ModelWriter(const Selection& selection, Format format) : selection_(&selection), format_(format) {
    for (const auto& [source, target] : selection.targets)
      groups_[target.scale_group].push_back(&target);
  }

  ShardWriter::Entries entries_for(const std::vector<const Tensor*>& sources) const {
    ShardWriter::Entries entries;
    for (const Tensor* source : sources) {
      const auto declare = [&](const std::string& name, ShardWriter::Entry entry) {
        if (!entries.emplace(name, std::move(entry)).second) {
          refuse(*source, "the output would have two tensors named {}", name);
        }
      };
      if (is_copied(*source)) declare(source->name, {source->dtype, source->shape, source->bytes});
      for (auto [i, end] = selection_->targets.equal_range(source); i != end; ++i) {
        const Target& target = i->second;
        const Names names(target, format_);
        const bool nvfp4 = format_ == Format::kNvfp4;
        declare(names.codes, bytes_entry(target, "U8", 2));
        declare(names.scales, bytes_entry(target, nvfp4 ? "F8_E4M3" : "U8", usual_block(format_)));
        if (nvfp4) declare(names.global_scale, {"F32", {}, sizeof(float)});
        if (const Tensor* bias = target.bias.tensor) {
          declare(names.bias,
                  {bias->dtype, {target.bias.columns}, target.bias.columns * width_of(*bias)});
        }
      }
    }
    return entries;
  }

  void write(const Tensor& source, ShardWriter& shard) {
    if (is_copied(source))
      shard.append(source.name, {source.data, static_cast<size_t>(source.bytes)});
    for (auto [i, end] = selection_->targets.equal_range(&source); i != end; ++i)
      write(i->second, shard);
  }

 private:
  static int64_t width_of(const Tensor& tensor) { return tensor.bytes / tensor.elements; }

  static ShardWriter::Entry bytes_entry(const Target& target, const char* dtype,
                                        int weights_to_a_byte) {
    const int64_t experts = std::ssize(target.matrices);
    const int64_t rows = target.matrices.front().rows;
    const int64_t columns = target.matrices.front().columns / weights_to_a_byte;
    return {dtype,
            target.stacked ? std::vector{experts, columns, rows} : std::vector{rows, columns},
            experts * rows * columns};
  }

  bool is_copied(const Tensor& tensor) const {
    return !selection_->targets.contains(&tensor) && !selection_->absorbed.contains(&tensor);
  }

  // This also refuses NaNs, so MXFP4 calls it too.
  float largest_in(const std::string& group) {
    const auto [known, added] = largest_.try_emplace(group, 0);
    if (!added) return known->second;
    for (const Target* target : groups_.at(group)) {
      for (const FloatMatrix& matrix : target->matrices) {
        known->second = std::max(known->second, largest_magnitude(matrix));
      }
    }
    return known->second;
  }

  void write(const Target& target, ShardWriter& shard) {
    const Names names(target, format_);
    const float largest = largest_in(target.scale_group);
    const float global_scale = format_ == Format::kNvfp4 ? nvfp4_global_scale(largest) : 1;
    if (format_ == Format::kNvfp4) {
      shard.append(names.global_scale, std::bit_cast<std::array<uint8_t, 4>>(global_scale));
    }
    for (const FloatMatrix& matrix : target.matrices) {
      Encoded encoded = encode(matrix, format_, global_scale);
      if (target.stacked) {
        encoded = {transposed(encoded.codes, matrix.rows), transposed(encoded.scales, matrix.rows)};
      }
      shard.append(names.codes, encoded.codes);
      shard.append(names.scales, encoded.scales);
    }
    if (const FloatMatrix& bias = target.bias; bias.tensor != nullptr) {
      const int64_t width = width_of(*bias.tensor);
      std::vector<uint8_t> bytes(bias.columns * width);
      for (int64_t i = 0; i < bias.columns; ++i) {
        std::memcpy(&bytes[i * width],
                    bias.tensor->data + (bias.first + i * bias.column_stride) * width, width);
      }
      shard.append(names.bias, bytes);
    }
  }

  const Selection* selection_;
  Format format_;
  std::map<std::string, std::vector<const Target*>> groups_;
  std::map<std::string, float> largest_;
};

}  // namespace

QuantizeSummary quantize_model(const fs::path& in, const fs::path& out, Format format,
                               const QuantizeProgress& progress) {
  const Config config(in);
  if (!config.find({"quantization_config"}).is_null() || fs::exists(in / "hf_quant_config.json")) {
    refuse(in, "the model is already quantized");
  }
  const Tensors tensors(in);
  const Selection selection = select_targets(tensors, config, format);
  if (selection.targets.empty()) refuse(in, "it has no linear layer that can be quantized");

  const OutputFolder pending(out);

  // Each shard keeps its tensors.
  std::map<fs::path, std::vector<const Tensor*>> shards;
  for (const auto& [name, tensor] : tensors.all()) shards[tensor.file->path()].push_back(&tensor);
  QuantizeSummary summary{.left = selection.left};
  ModelWriter writer(selection, format);
  Json shard_of;
  for (size_t number = 0; const auto& [path, sources] : shards) {
    const std::string file = shards.size() == 1 ? "model.safetensors"
                                                : fmt::format("model-{:05}-of-{:05}.safetensors",
                                                              ++number, shards.size());
    const ShardWriter::Entries entries = writer.entries_for(sources);
    ShardWriter shard(pending.partial() / file, entries);
    for (const Tensor* source : sources) {
      progress(source->name, tensors.all().size());
      writer.write(*source, shard);
      summary.bytes_before += source->bytes;
    }
    shard.finish();
    for (const auto& [name, entry] : entries) {
      if (shard_of.contains(name)) refuse(in, "the output would have two tensors named {}", name);
      shard_of[name] = file;
      summary.bytes_after += entry.bytes;
    }
  }
  if (shards.size() > 1) {
    const Json index = {{"metadata", {{"total_size", summary.bytes_after}}},
                        {"weight_map", shard_of}};
    write_file(pending.partial() / "model.safetensors.index.json", index.dump(2) + "\n");
  }
  write_configs(config, pending.partial(), format, selection);
  pending.publish();
  for (const auto& [source, target] : selection.targets)
    summary.matrices += std::ssize(target.matrices);
  return summary;
}

}  // namespace anyfp4::core
