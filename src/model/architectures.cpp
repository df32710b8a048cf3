#include "model/architectures.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "checkpoint/activations.h"

namespace anyfp4::core {
namespace {

constexpr int64_t kMostLayers = 4096;

// Lists one model's layers. Each architecture is a function that adds one decoder layer.
class Model {
 public:
  Model(const Config& config, const Quantization& quantization)
      : config_(config), quantization_(quantization), hidden_(size("hidden_size")) {}

  Outline list() {
    using Architecture = void (Model::*)();
    static const std::map<std::string, Architecture> architectures = {
        {"llama", &Model::qwen},
        {"mistral", &Model::qwen},
        {"qwen2", &Model::qwen},
        {"qwen3", &Model::qwen},
        {"qwen3_moe", &Model::qwen},
        {"qwen3_next", &Model::qwen_hybrid},
        {"qwen3_5", &Model::qwen_hybrid},
        {"qwen3_5_moe", &Model::qwen_hybrid},
        {"mixtral", &Model::mixtral},
        {"minimax_m2", &Model::mixtral},
        {"gpt_oss", &Model::gpt_oss},
        {"nemotron_h", &Model::nemotron},
        {"deepseek_v3", &Model::deepseek},
        {"kimi_k2", &Model::deepseek},
        {"glm4_moe", &Model::deepseek},
        {"deepseek_v32", &Model::indexed_deepseek},
        {"glm_moe_dsa", &Model::indexed_deepseek},
        {"minimax_m3", &Model::minimax_m3},
        {"minimax_m3_vl", &Model::minimax_m3},
        {"deepseek_v4", &Model::deepseek_v4},
        {"kimi_linear", &Model::kimi_linear},
        {"llama4", &Model::llama4},
        {"gemma4", &Model::gemma4}};
    const auto architecture = architectures.find(type_);
    const bool nested =
        config_.find({"llm_config", "language_config", "thinker_config"}).is_object();
    require(architecture != architectures.end() && !nested,
            "the layers of model_type '{}' are not known from a config alone; with its safetensors "
            "files in the folder, any model can be planned",
            type_);
    const int64_t count =
        type_ == "nemotron_h" ? std::ssize(nemotron_pattern()) : size("num_hidden_layers");
    require(count <= kMostLayers, "{} layers are too many", count);
    const std::string root = root_name();
    for (index_ = 0; index_ < count; ++index_) {
      prefix_ = fmt::format("{}layers.{}.", root, index_);
      (this->*architecture->second)();
    }
    prefix_ = root.starts_with("language_model.") ? "language_model." : "";
    if (config_.find({"tie_word_embeddings"}) != true && type_ != "deepseek_v4") {
      linear("lm_head", size("vocab_size"), hidden_);
    }
    outline_.others.push_back(
        {root + "embed_tokens", 2 * config_.size_or({"vocab_size"}, 0) * hidden_});
    return std::move(outline_);
  }

 private:
  int64_t size(const char* key) const { return config_.size({key}); }

  std::string root_name() const {
    if (type_ == "nemotron_h") return "backbone.";
    if (type_ == "deepseek_v4") return "";
    if (!config_.is_multimodal()) return "model.";
    const bool inner = type_.starts_with("qwen") || type_ == "gemma4";
    return inner ? "model.language_model." : "language_model.model.";
  }

  // `module` is the one whose declaration stands for the layer, which has so many `matrices`.
  LayerInfo& add(const std::string& name, const std::string& module, int64_t rows, int64_t columns,
                 int64_t matrices = 1) {
    LayerInfo& layer = outline_.layers.emplace_back(LayerInfo{.name = prefix_ + name});
    const std::optional<Scheme> scheme = quantization_.scheme_of(prefix_ + module);
    if (!scheme) {
      layer.other_type = "not FP4";
      const double bytes = static_cast<double>(quantization_.other_bits(prefix_ + module)) / 8 *
                           static_cast<double>(matrices) * static_cast<double>(rows) *
                           static_cast<double>(columns);
      require(bytes >= 0 && bytes < 0x1p62, "{} is too large", layer.name);
      outline_.others.push_back({layer.name, std::llround(bytes)});
      return layer;
    }
    layer.shape = {scheme->format, scheme->block, rows, columns};
    layer.precision = scheme->precision;
    validate(layer.shape, layer.name);
    return layer;
  }

  void linear(const std::string& name, int64_t rows, int64_t columns) {
    add(name, name, rows, columns);
  }

  void mlp(const std::string& name, int64_t width, bool gated = true) {
    if (width == 0) return;
    if (gated) linear(name + ".gate_proj", width, hidden_);
    linear(name + ".up_proj", width, hidden_);
    linear(name + ".down_proj", hidden_, width);
  }

  void experts(const std::string& name, int64_t hidden, const char* up = "up_proj") {
    const int64_t width = config_.size({"moe_intermediate_size", "intermediate_size"});
    const int64_t matrices = config_.experts() * (type_ == "nemotron_h" ? 2 : 3);
    outline_.others.push_back({prefix_ + name + "gate", 2 * config_.experts() * hidden_, false});
    LayerInfo& layer = add(name + "experts", name + "experts.0." + up, width, hidden, matrices);
    if (!layer.is_fp4()) return;
    layer.down = {layer.shape.format, layer.shape.block, hidden, width};
    validate(layer.down, layer.name);
    layer.experts = config_.experts();
    require(layer.experts > 0, "the number of experts (num_experts) is missing");
    layer.top_k = config_.top_k();
    layer.moe = moe_options(config_, layer.name);
  }

  int64_t head_size() const {
    return config_.size_or({"head_dim"}, hidden_ / size("num_attention_heads"));
  }

  int64_t kv_heads() const {
    return config_.size_or({"num_key_value_heads"}, size("num_attention_heads"));
  }

  // With an output gate, q_proj is twice as wide.
  void attention(const std::string& name, int64_t head, int64_t kv_heads, bool output_gate = false,
                 bool has_v = true) {
    const int64_t width = size("num_attention_heads") * head;
    linear(name + ".q_proj", output_gate ? 2 * width : width, hidden_);
    linear(name + ".k_proj", kv_heads * head, hidden_);
    if (has_v) linear(name + ".v_proj", kv_heads * head, hidden_);
    linear(name + ".o_proj", hidden_, width);
  }

  void plain_attention() { attention("self_attn", head_size(), kv_heads()); }

  void latent_attention() {
    const int64_t heads = size("num_attention_heads");
    const int64_t plain = size("qk_nope_head_dim");
    const int64_t rotary = size("qk_rope_head_dim");
    if (const int64_t rank = config_.size_or({"q_lora_rank"}, 0); rank > 0) {
      linear("self_attn.q_a_proj", rank, hidden_);
      linear("self_attn.q_b_proj", heads * (plain + rotary), rank);
    } else {
      linear("self_attn.q_proj", heads * (plain + rotary), hidden_);
    }
    linear("self_attn.kv_a_proj_with_mqa", size("kv_lora_rank") + rotary, hidden_);
    linear("self_attn.kv_b_proj", heads * (plain + size("v_head_dim")), size("kv_lora_rank"));
    linear("self_attn.o_proj", hidden_, heads * size("v_head_dim"));
  }

  bool is_every(const char* key, int64_t otherwise) const {
    return (index_ + 1) % std::max<int64_t>(config_.size_or({key}, otherwise), 1) == 0;
  }

  bool is_listed(const char* key) const {
    const Json& list = config_.find({key});
    return std::find(list.begin(), list.end(), index_) != list.end();
  }

  bool is_full_attention(int64_t usual_interval) const {
    const Json& types = config_.find({"layer_types"});
    if (types.is_null()) return is_every("full_attention_interval", usual_interval);
    return types.at(index_) == "full_attention";
  }

  void qwen_feed_forward() {
    if (config_.experts() == 0 || is_listed("mlp_only_layers") ||
        !is_every("decoder_sparse_step", 1)) {
      return mlp("mlp", size("intermediate_size"));
    }
    experts("mlp.", hidden_);
    mlp("mlp.shared_expert", config_.size_or({"shared_expert_intermediate_size"}, 0));
  }

  void qwen() {
    plain_attention();
    qwen_feed_forward();
  }

  void qwen_hybrid() {
    if (is_full_attention(4)) {
      attention("self_attn", head_size(), kv_heads(), true);
    } else {
      const int64_t heads = size("linear_num_value_heads");
      const int64_t keys = size("linear_num_key_heads") * size("linear_key_head_dim");
      const int64_t values = heads * size("linear_value_head_dim");
      if (type_ == "qwen3_next") {
        linear("linear_attn.in_proj_qkvz", 2 * keys + 2 * values, hidden_);
        linear("linear_attn.in_proj_ba", 2 * heads, hidden_);
      } else {
        linear("linear_attn.in_proj_qkv", 2 * keys + values, hidden_);
        linear("linear_attn.in_proj_z", values, hidden_);
        linear("linear_attn.in_proj_a", heads, hidden_);
        linear("linear_attn.in_proj_b", heads, hidden_);
      }
      linear("linear_attn.out_proj", hidden_, values);
    }
    qwen_feed_forward();
  }

  void mixtral() {
    plain_attention();
    experts("block_sparse_moe.", hidden_, "w3");
  }

  void gpt_oss() {
    plain_attention();
    experts("mlp.", hidden_);
  }

  std::string nemotron_pattern() const {
    std::string pattern = config_.text({"hybrid_override_pattern"});
    if (!pattern.empty()) return pattern;
    static const std::map<std::string, char> letters = {
        {"mamba", 'M'},     {"linear_attention", 'M'},
        {"attention", '*'}, {"full_attention", '*'},
        {"moe", 'E'},       {"mlp", '-'}};
    for (const std::string kind : config_.find({"layers_block_type"})) {
      require(letters.contains(kind), "the layer type '{}' is not known", kind);
      pattern += letters.at(kind);
    }
    require(!pattern.empty(), "hybrid_override_pattern or layers_block_type is missing");
    return pattern;
  }

  void nemotron() {
    const char kind = nemotron_pattern()[index_];
    if (kind == '*') return attention("mixer", head_size(), kv_heads());
    if (kind == '-') return mlp("mixer", size("intermediate_size"), false);
    if (kind == 'M') {
      const int64_t inner = size("mamba_num_heads") * size("mamba_head_dim");
      const int64_t state = size("n_groups") * size("ssm_state_size");
      linear("mixer.in_proj", 2 * inner + 2 * state + size("mamba_num_heads"), hidden_);
      return linear("mixer.out_proj", hidden_, inner);
    }
    require(kind == 'E', "the layer type '{}' is not known", kind);
    const int64_t latent = config_.size_or({"moe_latent_size"}, 0);
    experts("mixer.", latent > 0 ? latent : hidden_);
    mlp("mixer.shared_experts", size("moe_shared_expert_intermediate_size"), false);
    if (latent == 0) return;
    linear("mixer.fc1_latent_proj", latent, hidden_);
    linear("mixer.fc2_latent_proj", hidden_, latent);
  }

  bool is_dense() const {
    if (const Json& types = config_.find({"mlp_layer_types"}); types.is_array()) {
      return types.at(index_) == "dense";
    }
    if (const Json& sparse = config_.find({"moe_layer_freq"}); sparse.is_array()) {
      return sparse.at(index_) == 0;
    }
    return index_ < config_.size_or({"first_k_dense_replace"}, 0);
  }

  void deepseek() {
    if (type_ == "glm4_moe") {
      plain_attention();
    } else {
      latent_attention();
    }
    if (is_dense()) return mlp("mlp", size("intermediate_size"));
    experts("mlp.", hidden_);
    mlp("mlp.shared_experts",
        config_.size_or({"n_shared_experts"}, 0) * size("moe_intermediate_size"));
  }

  // Some of GLM-5's layers take the choice of the indexer before them.
  bool has_indexer() const {
    if (const Json& types = config_.find({"indexer_types"}); types.is_array()) {
      return types.at(index_) != "shared";
    }
    if (const Json& pattern = config_.find({"index_topk_pattern"}); pattern.is_string()) {
      return pattern.get<std::string>().find('S', index_) != static_cast<size_t>(index_);
    }
    const int64_t since = index_ + 1 - config_.size_or({"index_skip_topk_offset"}, 2);
    return since <= 0 || since % std::max<int64_t>(config_.size_or({"index_topk_freq"}, 1), 1) == 0;
  }

  void indexed_deepseek() {
    deepseek();
    if (!has_indexer()) return;
    const int64_t heads = size("index_n_heads");
    linear("self_attn.indexer.wq_b", heads * size("index_head_dim"), size("q_lora_rank"));
    linear("self_attn.indexer.wk", size("index_head_dim"), hidden_);
    linear("self_attn.indexer.weights_proj", heads, hidden_);
  }

  void minimax_m3() {
    plain_attention();
    const Json& sparse = config_.find({"sparse_attention_config"});
    const Json& types = config_.find({"layer_types"});
    const Json& indexed = member(sparse, "sparse_attention_freq");
    if (types.is_array() ? types.at(index_) != "full_attention"
                         : indexed.is_array() && indexed.at(index_) != 0) {
      const int64_t heads =
          whole_number(sparse, "sparse_num_index_heads", config_.size_or({"index_n_heads"}, 4));
      const int64_t head =
          whole_number(sparse, "sparse_index_dim", config_.size_or({"index_head_dim"}, 128));
      linear("self_attn.index_q_proj", heads * head, hidden_);
      linear("self_attn.index_k_proj", head, hidden_);
    }
    if (is_dense()) return mlp("mlp", size("dense_intermediate_size"));
    experts("block_sparse_moe.", hidden_, "w3");
    mlp("block_sparse_moe.shared_experts", config_.size_or({"shared_intermediate_size"}, 0));
  }

  // Releases of these two have FP4 in their routed experts alone, so only those are listed.
  void deepseek_v4() {
    outline_.counts_all = false;
    experts("ffn.", hidden_, "w3");
  }

  void kimi_linear() {
    outline_.counts_all = false;
    if (is_dense()) return;
    experts("block_sparse_moe.", config_.size_or({"routed_expert_hidden_size"}, hidden_), "w3");
  }

  void llama4() {
    plain_attention();
    const bool sparse = config_.find({"moe_layers"}).is_null()
                            ? is_every("interleave_moe_layer_step", 1)
                            : is_listed("moe_layers");
    if (!sparse) return mlp("feed_forward", size("intermediate_size_mlp"));
    experts("feed_forward.", hidden_);
    mlp("feed_forward.shared_expert", size("intermediate_size"));
  }

  void gemma4() {
    if (is_full_attention(6)) {
      attention("self_attn", size("global_head_dim"),
                config_.size_or({"num_global_key_value_heads"}, kv_heads()), false,
                config_.find({"attention_k_eq_v"}) != true);
    } else {
      plain_attention();
    }
    mlp("mlp", size("intermediate_size"));
    if (config_.experts() > 0) experts("", hidden_);
  }

  const Config& config_;
  const Quantization& quantization_;
  std::string type_ = config_.model_type();
  int64_t hidden_;
  int64_t index_ = 0;   // of the decoder layer being listed
  std::string prefix_;  // of its names
  Outline outline_;
};

}  // namespace

Outline outline_from_config(const Config& config, const Quantization& quantization) {
  Outline outline = blaming(config.path(), [&] { return Model(config, quantization).list(); });
  if (std::ranges::none_of(outline.layers, &LayerInfo::is_fp4)) {
    refuse(config.path(), "neither this nor hf_quant_config.json declares an FP4 layer");
  }
  return outline;
}

}  // namespace anyfp4::core
