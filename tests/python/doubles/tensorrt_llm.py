"""A double of what the adapter uses of TensorRT-LLM, which can't be installed without a GPU stack.

It keeps the engine's habits that could hide a mistake: it builds on the meta device, passes over a
module for which it finds no tensors, casts what it copies, and drops a loader that comes with a
format. Its models have projections and experts but no attention, and `LLM.call` runs one module.
"""

import abc
import enum
import json
import multiprocessing
import pickle
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

__version__ = "1.4.0rc1"
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
TensorParallelMode = enum.Enum("TensorParallelMode", "COLUMN ROW")
LoadFormat = enum.Enum("LoadFormat", "AUTO DUMMY")
ActivationType = enum.Enum("ActivationType", "Swiglu SwigluBias")


def parameter(*shape, dtype):
    return torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


def remove_weights(module):
    for own in module.modules():
        own._parameters.clear()


class LinearMethodBase(abc.ABC):
    @abc.abstractmethod
    def create_weights(self): ...
    @abc.abstractmethod
    def apply(self): ...
    @abc.abstractmethod
    def load_weights_vanilla(self): ...
    @abc.abstractmethod
    def load_weights_fused_qkv_linear(self): ...
    @abc.abstractmethod
    def load_weights_fused_gate_up_linear(self): ...


class Linear(torch.nn.Module):
    def __init__(self, config, inputs, parts, mode, bias=False):
        super().__init__()
        self.mapping, self.tp_mode, self.has_bias = config.mapping, mode, bias
        self.tp_size, self.tp_rank = config.mapping.tp_size, config.mapping.tp_rank
        self.dtype, self.tp_sharding = config.pretrained_config.torch_dtype, None
        by_row = mode == TensorParallelMode.ROW
        self.parts = [own if by_row else own // self.tp_size for own in parts]
        self.in_features = inputs // self.tp_size if by_row else inputs
        self.out_features = sum(self.parts)
        self.weight = parameter(self.out_features, self.in_features, dtype=self.dtype)
        self.bias = parameter(self.out_features, dtype=self.dtype) if bias else None
        plain = torch.nn.functional.linear
        self.quant_method = SimpleNamespace(apply=lambda own, x, bias: plain(x, own.weight, bias))

    def shard(self, values):
        axis = int(self.tp_mode == TensorParallelMode.ROW)
        whole = values.ndim <= axis or values.shape[axis] == 1
        return values if whole else values.chunk(self.tp_size, axis)[self.tp_rank]

    def load_weights(self, weights):
        for key, own in self.named_parameters():
            own.copy_(torch.cat([self.shard(part[key]) for part in weights]))

    def apply_linear(self, input, bias):
        return self.quant_method.apply(self, input, bias)

    def forward(self, x):
        """Unlike the engine's, it takes the whole input and gives the whole output."""
        if self.tp_mode == TensorParallelMode.ROW:
            y = self.apply_linear(self.shard(x), None if self.tp_rank else self.bias)
            return sum(self.mapping.gather(y))
        ranks = [
            y.split(self.parts, 1) for y in self.mapping.gather(self.apply_linear(x, self.bias))
        ]
        return torch.cat([own for part in zip(*ranks, strict=True) for own in part], 1)


class LMHead(Linear):
    def apply_linear(self, input, bias):
        return input @ self.weight.T


class Routing:
    def __init__(self, top_k):
        self.top_k = top_k

    def apply(self, router_logits, input_ids=None):
        best = router_logits.topk(self.top_k)
        return best.indices.int(), best.values.float().softmax(1)


class ConfigurableMoE(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        sizes, mapping = config.pretrained_config, config.mapping
        assert config.moe_backend == "CUTLASS"
        self.num_experts = getattr(sizes, "num_experts", None) or sizes.num_local_experts
        self.hidden_size = sizes.hidden_size
        self.intermediate_size = getattr(sizes, "moe_intermediate_size", sizes.intermediate_size)
        self.routing_method, self.dtype = Routing(sizes.num_experts_per_tok), sizes.torch_dtype
        kind, limit = ("SwigluBias", 7) if sizes.model_type == "gpt_oss" else ("Swiglu", None)
        self.activation = SimpleNamespace(
            kind=ActivationType[kind], constants=lambda: SimpleNamespace(limit=limit)
        )
        self.parallel_size, self.ep_size = mapping.tp_size, mapping.moe_ep_size
        self.tp_size = self.parallel_size // self.ep_size
        self.tp_rank, ep_rank = divmod(mapping.tp_rank, self.ep_size)
        local = self.num_experts // self.ep_size
        self.slot_start, self.slot_end = ep_rank * local, (ep_rank + 1) * local
        self.all_reduce = lambda y: sum(mapping.gather(y))
        # As in the engine's models, of which some leave the sum over ranks to the layer.
        self.reduce_results = sizes.model_type == "gpt_oss"
        self.apply_router_weight_on_input, self.dwdp_manager = False, None
        self.backend = torch.nn.Module()
        self.backend.w2_weight = parameter(local, self.hidden_size, 1, dtype=self.dtype)

    def reducescatter_or_allreduce(self, inputs):
        return self.all_reduce(inputs) if self.reduce_results else inputs

    def forward_impl(self, x, router_logits, **options):
        raise AssertionError("the engine's own experts ran")

    def forward(self, x, router_logits, do_finalize=True, output_dtype=None, **options):
        dp = {"all_rank_num_tokens": None, "use_dp_padding": None}
        return self.forward_impl(
            x, router_logits, do_finalize=do_finalize, output_dtype=output_dtype, **dp, **options
        )


def attention(config):
    sizes, (column, row) = config.pretrained_config, TensorParallelMode
    q, kv = (own * sizes.head_dim for own in (sizes.num_attention_heads, sizes.num_key_value_heads))
    bias, gated = getattr(sizes, "attention_bias", False), sizes.model_type == "qwen3_next"
    return {
        "qkv_proj": Linear(
            config, sizes.hidden_size, [2 * q if gated else q, kv, kv], column, bias
        ),
        "o_proj": Linear(config, q, [sizes.hidden_size], row, bias),
    }


def linear_attention(config):
    sizes, (column, row) = config.pretrained_config, TensorParallelMode
    keys = sizes.linear_num_key_heads * sizes.linear_key_head_dim
    values = sizes.linear_num_value_heads * sizes.linear_value_head_dim
    return {
        "in_proj_qkvz": Linear(config, sizes.hidden_size, [2 * (keys + values)], column),
        "out_proj": Linear(config, values, [sizes.hidden_size], row),
    }


def mlp(config, width):
    hidden, (column, row) = config.pretrained_config.hidden_size, TensorParallelMode
    return {
        "gate_up_proj": Linear(config, hidden, [width, width], column),
        "down_proj": Linear(config, width, [hidden], row),
    }


def decoder_layer(config, index):
    sizes, group = config.pretrained_config, torch.nn.ModuleDict
    if sizes.model_type == "qwen3_next" and sizes.layer_types[index] == "linear_attention":
        layer = group({"linear_attn": group(linear_attention(config))})
    else:
        layer = group({"self_attn": group(attention(config))})
    sparse = hasattr(sizes, "num_experts_per_tok")
    layer.mlp = group(
        {"experts": ConfigurableMoE(config)} if sparse else mlp(config, sizes.intermediate_size)
    )
    if width := getattr(sizes, "shared_expert_intermediate_size", 0):
        layer.mlp.shared_expert = group(mlp(config, width))
    return layer


class AutoModelForCausalLM:
    @staticmethod
    def from_config(config):
        sizes, model = config.pretrained_config, torch.nn.Module()
        layers = torch.nn.ModuleList(
            decoder_layer(config, i) for i in range(sizes.num_hidden_layers)
        )
        if config.mapping.pp_size > 1:  # This is the first stage.
            remove_weights(layers[len(layers) // config.mapping.pp_size :])
        model.model_config, model.model = config, torch.nn.ModuleDict({"layers": layers})
        column = TensorParallelMode.COLUMN
        model.lm_head = LMHead(config, sizes.hidden_size, [sizes.vocab_size], column)
        return model


class HfCheckpointLoader:
    def load_config(self, checkpoint_dir, *, mapping, moe_backend, dtype, model_kwargs):
        stored = json.loads(Path(checkpoint_dir, "config.json").read_text())
        sizes = SimpleNamespace(**stored | (model_kwargs or {}) | {"torch_dtype": dtype})
        side_file = Path(checkpoint_dir, "hf_quant_config.json")
        declared = "quantization_config" in stored or side_file.exists()
        return SimpleNamespace(
            pretrained_config=sizes,
            quant_config=SimpleNamespace(quant_algo="NVFP4" if declared else None),
            mapping=mapping,
            moe_backend=moe_backend,
        )

    def load_weights(self, checkpoint_dir, mapping, **options):
        raise RuntimeError("the engine's own loader ran")


def preprocess_weights(weights):
    """A model's mapper may reorder rows here."""
    return weights


class ModelLoader:
    def __init__(self, llm_args, mapping):
        self.llm_args, self.mapping = llm_args, mapping
        self.spec_config, self.lora_config = llm_args.speculative_config, llm_args.lora_config
        self.model_weights_memory_tag = llm_args.sleep_config and "weights"

    def load(self, checkpoint_dir, checkpoint_loader):
        asked = self.llm_args
        config = checkpoint_loader.load_config(
            checkpoint_dir=checkpoint_dir,
            mapping=self.mapping,
            moe_backend=asked.moe_config.backend,
            dtype=asked.dtype,
            model_kwargs=asked.model_kwargs,
        )
        model = AutoModelForCausalLM.from_config(config)
        # What the checkpoint doesn't fill would be whatever the memory held.
        model._apply(lambda own: torch.ones_like(own, device="cpu") if own.is_meta else own)
        model.to(asked.device)
        weights = checkpoint_loader.load_weights(checkpoint_dir, mapping=self.mapping, model=model)
        self.reload(model, preprocess_weights(weights))
        return model, None

    def reload(self, model, weights):
        for name, module in model.named_modules():
            parent, dot, last = name.rpartition(".")
            prefixes = [f"{parent}{dot}{own}." for own in FUSED.get(last, [last])]
            parts = [
                {key.removeprefix(own): weights[key] for key in weights if key.startswith(own)}
                for own in prefixes
            ]
            if module._parameters and any(parts):
                module.load_weights(parts)


DEFAULTS = {
    "checkpoint_format": None,
    "checkpoint_loader": None,
    "context_parallel_size": 1,
    "device": "cpu",  # The engine has no such option.
    "dtype": torch.float32,
    "enable_attention_dp": False,
    "enable_locality_domains": False,
    "enable_min_latency": False,
    "force_dynamic_quantization": False,
    "kv_cache_config": SimpleNamespace(dtype="auto"),
    "load_format": LoadFormat.AUTO,
    "lora_config": None,
    "model_kwargs": None,
    "moe_cluster_parallel_size": 1,
    "moe_config": SimpleNamespace(backend="AUTO", load_balancer=None),
    "moe_expert_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "sleep_config": None,
    "speculative_config": None,
    "tensor_parallel_size": 1,
}


class Worker:
    def __init__(self, folder, pickled, rank=0, peer=None):
        asked, self.rank, self.peer = pickle.loads(pickled), rank, peer
        mapping = SimpleNamespace(
            tp_size=asked.tensor_parallel_size,
            tp_rank=rank,
            pp_size=asked.pipeline_parallel_size,
            cp_size=asked.context_parallel_size,
            moe_ep_size=asked.moe_expert_parallel_size,
            moe_cluster_size=asked.moe_cluster_parallel_size,
            enable_attention_dp=asked.enable_attention_dp,
            gather=self.gather,
        )
        self.model_loader = ModelLoader(asked, mapping)
        checkpoint_loader = asked.checkpoint_loader or HfCheckpointLoader()
        self.model, _ = self.model_loader.load(folder, checkpoint_loader)

    def gather(self, own):
        if self.peer is None:
            return [own]
        self.peer.send_bytes(pickle.dumps(own))
        both = [own, pickle.loads(self.peer.recv_bytes())]
        return both[::-1] if self.rank else both

    def call(self, name, *inputs):
        module = self.model.get_submodule(name)
        y = module(*inputs)
        return y if getattr(module, "reduce_results", True) else module.all_reduce(y)


def second_rank(folder, pickled, peer):
    """A fresh process, which knows of the adapter only what the arguments bring."""
    worker = Worker(folder, pickled, 1, peer)
    while call := pickle.loads(peer.recv_bytes()):
        worker.call(*call)


class LLM:
    def __init__(self, model, **options):
        asked = SimpleNamespace(**DEFAULTS | options)
        if asked.checkpoint_format is not None:
            asked.checkpoint_loader = None
        pickled, self.peer = pickle.dumps(asked), None
        if asked.tensor_parallel_size == 2:
            context = multiprocessing.get_context("spawn")
            self.peer, theirs = context.Pipe()
            context.Process(target=second_rank, args=(model, pickled, theirs), daemon=True).start()
            theirs.close()
        self.worker = Worker(str(model), pickled, 0, self.peer)

    def call(self, *call):
        if self.peer:
            self.peer.send_bytes(pickle.dumps(call))
        return self.worker.call(*call)

    def shutdown(self):
        if self.peer:
            self.peer.send_bytes(pickle.dumps(()))


def serve():
    print(LLM(sys.argv[2]).worker.model)


for path, names in {
    "_torch.models.checkpoints.hf.checkpoint_loader": {"HfCheckpointLoader": HfCheckpointLoader},
    "_torch.models.modeling_auto": {"AutoModelForCausalLM": AutoModelForCausalLM},
    "_torch.models.modeling_utils": {"remove_weights": remove_weights},
    "_torch.modules.linear": {
        o.__name__: o for o in (Linear, LinearMethodBase, TensorParallelMode)
    },
    "_torch.moe.fused_moe.configurable_moe": {"ConfigurableMoE": ConfigurableMoE},
    "_torch.pyexecutor.model_loader": {"ModelLoader": ModelLoader},
    "commands.serve": {"main": serve},
}.items():
    sys.modules[f"{__name__}.{path}"] = module = ModuleType(f"{__name__}.{path}")
    vars(module).update(names)
