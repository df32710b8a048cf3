#include "quantize/quantize.h"

#include <cstring>

#include "checkpoint/checkpoint.h"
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

void write_as_bf16(const FloatWeights& weights, ShardWriter& shard) {
  const Tensor& tensor = weights.tensor();
  const int64_t columns = tensor.shape.back();
  std::vector<uint16_t> row(columns);
  for (int64_t first = 0; first < tensor.elements; first += columns) {
    weights.expand(first, columns, Dtype::kBf16, row.data());
    shard.append(tensor.name, {reinterpret_cast<const uint8_t*>(row.data()), 2 * row.size()});
  }
}

class ModelWriter {
 public:
  ModelWriter(const Selection& selection, const Recipe& recipe)
      : selection_(&selection), format_(recipe.format), scales_(recipe.scales) {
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
      if (selection_->widened.contains(source)) {
        declare(source->name, {"BF16", source->shape, 2 * source->elements});
      } else if (is_copied(*source)) {
        declare(source->name, {source->dtype, source->shape, source->bytes});
      }
      for (auto [i, end] = selection_->targets.equal_range(source); i != end; ++i) {
        const Target& target = i->second;
        const Names names(target, format_);
        const bool nvfp4 = format_ == Format::kNvfp4;
        declare(names.codes, bytes_entry(target, "U8", 2));
        declare(names.scales, bytes_entry(target, nvfp4 ? "F8_E4M3" : "U8", usual_block(format_)));
        if (nvfp4) declare(names.global_scale, {"F32", {}, sizeof(float)});
        if (target.bias.source != nullptr) {
          const Tensor& bias = target.bias.source->tensor();
          declare(names.bias,
                  {bias.dtype, {target.bias.columns}, target.bias.columns * width_of(bias)});
        }
      }
    }
    return entries;
  }

  void write(const Tensor& source, ShardWriter& shard) {
    if (const auto fp8 = selection_->widened.find(&source); fp8 != selection_->widened.end()) {
      write_as_bf16(*fp8->second, shard);
    } else if (is_copied(source)) {
      shard.append(source.name, {source.data, static_cast<size_t>(source.bytes)});
    }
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
    return !selection_->targets.contains(&tensor) && !selection_->dropped.contains(&tensor);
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
      Encoded encoded = encode(matrix, format_, scales_, global_scale);
      if (target.stacked) {
        encoded = {transposed(encoded.codes, matrix.rows), transposed(encoded.scales, matrix.rows)};
      }
      shard.append(names.codes, encoded.codes);
      shard.append(names.scales, encoded.scales);
    }
    if (const FloatMatrix& bias = target.bias; bias.source != nullptr) {
      const Tensor& tensor = bias.source->tensor();
      const int64_t width = width_of(tensor);
      std::vector<uint8_t> bytes(bias.columns * width);
      for (int64_t i = 0; i < bias.columns; ++i) {
        std::memcpy(&bytes[i * width], tensor.data + (bias.first + i * bias.column_stride) * width,
                    width);
      }
      shard.append(names.bias, bytes);
    }
  }

  const Selection* selection_;
  Format format_;
  Scales scales_;
  std::map<std::string, std::vector<const Target*>> groups_;
  std::map<std::string, float> largest_;
};

void require_16_bit_or_fp8(const fs::path& in, const Config& config, const Tensors& tensors) {
  if (!declares_quantization(config)) return;
  const auto is_fp8 = [](const auto& entry) { return is_fp8_weight(entry.second); };
  if (holds_fp4(tensors) || std::ranges::none_of(tensors.all(), is_fp8)) {
    refuse(in, "the model is already quantized, and not as FP8");
  }
  // That refuses what it doesn't know, and rotations.
  if (!quant_method(config).ends_with("fp8")) read_quantization(config);
}

// Each shard keeps its tensors.
struct Shard {
  std::string file;
  std::vector<const Tensor*> sources;
  ShardWriter::Entries entries;
};

std::vector<Shard> plan_shards(const Tensors& tensors, const ModelWriter& writer) {
  std::map<fs::path, std::vector<const Tensor*>> by_file;
  for (const auto& [name, tensor] : tensors.all()) by_file[tensor.file->path()].push_back(&tensor);
  std::vector<Shard> shards;
  for (const auto& [path, sources] : by_file) {
    const std::string file = by_file.size() == 1 ? "model.safetensors"
                                                 : fmt::format("model-{:05}-of-{:05}.safetensors",
                                                               shards.size() + 1, by_file.size());
    shards.push_back({file, sources, writer.entries_for(sources)});
  }
  return shards;
}

// Returns the bytes of all tensors.
int64_t write_index(const fs::path& in, const std::vector<Shard>& shards, const fs::path& folder) {
  Json shard_of;
  int64_t bytes = 0;
  for (const Shard& shard : shards) {
    for (const auto& [name, entry] : shard.entries) {
      if (shard_of.contains(name)) refuse(in, "the output would have two tensors named {}", name);
      shard_of[name] = shard.file;
      bytes += entry.bytes;
    }
  }
  if (shards.size() > 1) {
    const Json index = {{"metadata", {{"total_size", bytes}}}, {"weight_map", shard_of}};
    write_file(folder / "model.safetensors.index.json", index.dump(2) + "\n");
  }
  return bytes;
}

// The reader judges names, types and shapes, so headers are enough and no work is lost.
void require_readable(const fs::path& in, const std::vector<Shard>& shards,
                      const fs::path& folder) {
  for (const Shard& shard : shards)
    ShardWriter(folder / shard.file, shard.entries).fill_with_zeros();
  try {
    const Checkpoint checkpoint(folder);
  } catch (const Error& error) {
    std::string cause = error.what();
    if (cause.starts_with(folder.string()))
      cause.erase(0, cause.find(": ", folder.string().size()) + 2);
    refuse(in, "its FP4 form could not be loaded: {}", cause);
  }
}

}  // namespace

QuantizeSummary quantize_model(const fs::path& in, const fs::path& out, const Recipe& recipe,
                               const QuantizeProgress& progress) {
  const Config config(in);
  const Tensors tensors(in);
  require_16_bit_or_fp8(in, config, tensors);
  const Selection selection =
      select_targets(tensors, config, recipe.format, {recipe.ignore, recipe.only});
  if (selection.targets.empty()) refuse(in, "it has no linear layer that can be quantized");
  ModelWriter writer(selection, recipe);
  const std::vector<Shard> shards = plan_shards(tensors, writer);

  const OutputFolder pending(out);
  QuantizeSummary summary{.bytes_after = write_index(in, shards, pending.partial()),
                          .left = selection.left};
  summary.left.insert(selection.left_tensors.begin(), selection.left_tensors.end());
  write_configs(config, pending.partial(), recipe.format, selection);
  require_readable(in, shards, pending.partial());
  for (const Shard& shard : shards) {
    ShardWriter file(pending.partial() / shard.file, shard.entries);
    for (const Tensor* source : shard.sources) {
      progress(source->name, tensors.all().size());
      writer.write(*source, file);
      summary.bytes_before += source->bytes;
    }
    file.finish();
  }
  pending.publish();
  for (const auto& [source, target] : selection.targets)
    summary.matrices += std::ssize(target.matrices);
  return summary;
}

}  // namespace anyfp4::core
