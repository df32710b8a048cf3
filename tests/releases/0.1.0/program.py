"""Prints a line for each thing that it finds."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import anyfp4
import anyfp4.nn
import numpy as np
import torch

HERE = Path(__file__).parent


def show(name, values):
    values = torch.as_tensor(values).flatten().tolist()
    print(f"{name}:", *(f"{value:.7g}" for value in values[:: 1 + len(values) // 16]))


def command(*arguments):
    line = [sys.executable, "-m", "anyfp4", *map(str, arguments), "--json"]
    return json.loads(subprocess.check_output(line))


codes = (np.arange(4 * 64 * 32) ** 2 % 251).astype(np.uint8).reshape(4, 64, 32)
scales = (0x18 + np.arange(4 * 64 * 4) * 7 % 17).astype(np.uint8).reshape(4, 64, 4)
values = ((np.arange(4 * 64) * 37 % 29 - 14) / 8).astype(np.float32).reshape(4, 64)
x = torch.from_numpy(values[:3])

first = anyfp4.Weight("nvfp4", codes[0], scales[0], 0.5, 0.01, values[0], pre_quant_scale=values[1])
second = anyfp4.Weight(
    format="nvfp4",
    codes=torch.from_numpy(codes[1]),
    scales=torch.from_numpy(scales[1]).view(torch.float8_e4m3fn),
    input_scale_fp8=0.1,
    pre_quant_scale=values[1],
    high_nibble_first=True,
)
linear = anyfp4.Linear([first, second], "a8", "cpu", workspace_limit=1 << 20, layout="panel")
print("linear is:", linear, linear.experts, linear.packed_bytes > 4096, first, first.experts)
out, workspace = np.empty((3, 128), np.float32), np.empty(linear.workspace_bytes(3), np.uint8)
show("linear", linear(values[:3], out=out, workspace=workspace, kernel="cpu_simd"))
plan = linear.plan(3, dtype=torch.float32, kernel=None)
print("its plan:", isinstance(plan, anyfp4.Plan), plan.kernel, plan.allowed_precision, plan.layout)

ids, weights = anyfp4.route(
    x[:, :4], 2, "sigmoid", normalize=True, scale=2, correction_bias=x[0, :4], groups=2
)
show("routing", weights)
stack = anyfp4.Weight("mxfp4", codes, scales[..., :2] // 4 + 114, global_scale=1.5, bias=values)
options = {"expert_map": [3, -1, 1, 0], "weights_on_input": True, "routed_scale": 2, "limit": 3}
moe = anyfp4.MoE(stack, stack, stack, "gpt_oss", "a16", "cpu", **options)
show("moe", moe(x, ids, weights))
show("with another map", moe(x, ids, weights, expert_map=[0, 1, 2, 3]))
print("its plan:", moe.plan(3, 2).tokens, moe.workspace_bytes(3, 2) > 0)

dense, sparse = anyfp4.nn.Linear(linear), anyfp4.nn.MoE(moe)
print("modules:", dense.layer is linear, dense.in_features, dense.out_features, sparse.num_experts)
show("module", copy.deepcopy(dense).half().to("cpu")(x))
show("linear op", torch.ops.anyfp4.linear(x, dense.handle, dense.out_features))
show("moe op", torch.ops.anyfp4.moe(x, ids, weights, sparse.handle))

# This release's modules put nothing in a state dict, so one that it saved is like this.
model = torch.nn.Sequential(torch.nn.LayerNorm(64), dense)
saved = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Identity()).state_dict()
print("a state dict:", model.load_state_dict(saved))

for name in ("nvfp4", "mxfp4"):
    folder = HERE / name
    checkpoint = anyfp4.Checkpoint(folder)
    ours = [key for key, layer in checkpoint.layers.items() if layer["op"] != "other"]
    print(f"{name} is:", checkpoint.dialect, len(ours))
    show("its linear", checkpoint.linear(ours[1:3], precision="a16", device="cpu")(x))
    show("its moe", checkpoint.moe(ours[0], None, "cpu", workspace_limit=1 << 20)(x, ids, weights))
    whole = anyfp4.from_pretrained(folder, device="cpu", precision="a16", dtype=torch.float32)
    show("its logits", whole(torch.arange(3, 9)[None]).logits[0, -1])
    print("its experts:", whole.model.layers[0].mlp.experts.layer)
    report = anyfp4.plan(folder, gpu="sm_120", precision="a8", tokens=16, tp=2)
    flags = ("--gpu", "sm_120", "--precision", "a8", "--tokens", 16, "--tp", 2)
    print("its plan:", report == command("plan", folder, *flags), report["tensor_parallel"])
    flags = ("--device", "cpu", "--dtype", "fp16", "--tokens", "1,5", "--kernel", "cpu_simd")
    print("its check:", command("check", folder, *flags)["layers_passed"])

try:
    anyfp4.Checkpoint(HERE)
except anyfp4.CheckpointError:
    print("a folder with no model: refused")
print("support:", sorted(command("support")["cells"][0]), isinstance(anyfp4.__version__, str))
