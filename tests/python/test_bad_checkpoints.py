"""What is damaged or not understood is refused by name; what is merely untidy is read."""

import json
import shutil
import struct

import anyfp4
import pytest
import torch
from conftest import FIXTURES, cli

DENSE, SPARSE = "qwen3-modelopt-nvfp4", "qwen3moe-modelopt-nvfp4"
COMPRESSED = "qwen3-compressed-tensors-nvfp4"
INDEX = "model.safetensors.index.json"
Q = "model.layers.0.self_attn.q_proj"
EXPERTS = "model.layers.0.mlp.experts"


def assert_refused(folder, *causes):
    result = cli("check", folder, "--device", "cpu", "--tokens", "1", most_bytes=1 << 30)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    for cause in (str(folder), *causes):
        assert cause in result.stderr


def test_scale_blocks_along_n():
    folder = FIXTURES / "refuse-gptoss-modelopt-mxfp4"
    assert_refused(folder, "model.safetensors", f"{EXPERTS}.down_proj", "run along N")
    with pytest.raises(anyfp4.CheckpointError, match="run along N"):
        anyfp4.Checkpoint(folder)


def put(key, value):
    return lambda tensors: tensors.update({key: value})


def drop(prefix):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if key.startswith(prefix)]


def scales(columns, byte=0x38):
    return torch.full((128, columns), byte, dtype=torch.uint8).view(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("name", "change", "causes"),
    [
        (DENSE, lambda t: t.pop(f"{Q}.weight_scale"), (Q, "missing")),
        (DENSE, drop(f"{Q}.weight_scale_2"), (f"{Q}.weight_scale_2 is missing",)),
        (COMPRESSED, drop(f"{Q}.weight_global_scale"), ("weight_global_scale is missing",)),
        (DENSE, put(f"{Q}.weight_scale", scales(8, 0x7F)), (Q, "NaN")),
        (DENSE, put(f"{Q}.weight_scale", scales(2)), (Q, "each 16 or 32")),
        (DENSE, put(f"{Q}.weight_scale_2", torch.tensor(0.0)), (Q, "finite and positive")),
        (DENSE, put(f"{Q}.weight_scale_2", torch.ones(128)), (Q, "expected 1 value")),
        (COMPRESSED, put(f"{Q}.weight_global_scale", torch.zeros(1)), (Q, "finite and positive")),
        (
            DENSE,
            put(f"{Q}.svdquant_lora_a", torch.ones(4, 128)),
            ("svdquant_lora_a", "not understood"),
        ),
        (COMPRESSED, put(f"{Q}.v_input.weight", torch.eye(4)), ("v_input", "not understood")),
        (SPARSE, drop(f"{EXPERTS}.2.up_proj"), (EXPERTS, "expert 2 has no FP4 up")),
        (SPARSE, drop(f"{EXPERTS}.3."), (EXPERTS, "3 FP4 experts, but config.json says 4")),
    ],
)
def test_bad_tensors(editable, name, change, causes):
    assert_refused(editable(name).tensors(change).folder, *causes)


def test_bad_values_are_checkpoint_errors_in_python(editable):
    checkpoint = editable(DENSE).tensors(put(f"{Q}.weight_scale", scales(8, 0x7F))).open()
    with pytest.raises(anyfp4.CheckpointError, match="q_proj.*NaN"):
        checkpoint.linear(Q)
    with pytest.raises(anyfp4.CheckpointError, match="no such layer"):
        checkpoint.linear("nowhere")
    with pytest.raises(anyfp4.CheckpointError, match="not an MoE"):
        checkpoint.moe(Q)


def quantization(**changes):
    return lambda config: config["quantization_config"].update(changes)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (COMPRESSED, quantization(quant_method="gptq"), "quant_method 'gptq'"),
        (COMPRESSED, quantization(transform_config={"config_groups": {}}), "transform_config"),
        (COMPRESSED, quantization(sparsity_config={"format": "sparse-24"}), "sparsity_config"),
        (COMPRESSED, quantization(ignore=["re:("]), "the pattern 're:('"),
        (COMPRESSED, quantization(ignore=[3]), "must be string"),
        (SPARSE, lambda c: c.update(hidden_act="mish"), "'mish'"),
        (SPARSE, lambda c: c.update(swiglu_limit=7), "swiglu_limit"),
        (SPARSE, lambda c: c.update(num_experts_per_tok="two"), "num_experts_per_tok"),
        (SPARSE, lambda c: c.update(num_experts_per_tok=5), "more than the 4 experts"),
    ],
)
def test_bad_configs(editable, name, change, cause):
    assert_refused(editable(name).json(change).folder, "config.json", cause)


def test_an_unknown_fp4_algorithm(editable):
    def change(side):
        side["quantization"]["quant_algo"] = "NVFP4_SVD"

    assert_refused(editable(DENSE).json(change, "hf_quant_config.json").folder, "NVFP4_SVD")


def shard(header):
    return struct.pack("<Q", len(header)) + header


def with_header(change):
    def rewrite(data):
        (size,) = struct.unpack_from("<Q", data)
        header = json.loads(data[8 : 8 + size])
        change(header[f"{Q}.weight"], header)
        return shard(json.dumps(header).encode()) + data[8 + size :]

    return rewrite


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:5], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"<html>Not found</html>", "not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (with_header(lambda entry, _: entry.update(shape=[2**62, 64])), "overflows"),
        (with_header(lambda entry, _: entry.update(shape=[-128, -64])), "non-negative"),
        (with_header(lambda entry, _: entry.update(shape=[128, 65])), "needs 8320 bytes"),
        (with_header(lambda entry, header: header.update(twin=entry)), "overlap"),
        (with_header(lambda entry, _: entry.update(shape=[0, 2**62])), "overflows"),
        (with_header(lambda entry, _: entry.update(shape=[1] * 17)), "over 16 entries"),
        (with_header(lambda entry, _: entry.update(shape={"rows": 1})), "one list"),
        (with_header(lambda entry, _: entry.pop("shape")), "needs a dtype, a shape"),
        (with_header(lambda entry, _: entry.update(data_offsets=[0, 2**64 - 1])), "non-negative"),
        (with_header(lambda entry, _: entry.update(data_offsets=[9, 1])), "a start and an end"),
        (with_header(lambda entry, header: header.update({"." * 1025: entry})), "over 1024 bytes"),
        (lambda data: data.replace(b"k_proj.weight_scale_2", b"q_proj.weight_scale_2"), "also in"),
        (lambda data: shard(b'{"__metadata__":' + b"[" * 10**6), "nested over 64 deep"),
        (lambda data: shard(b"[]"), "expected a JSON object"),
        (lambda data: struct.pack("<Q", 10**8 + 1) + data[8:], "the limit is 100000000"),
    ],
)
def test_damaged_files(editable, change, cause):
    copy = editable(DENSE)
    copy.file.write_bytes(change(copy.file.read_bytes()))
    assert_refused(copy.folder, "model.safetensors", cause)


def test_bad_folders(editable, tmp_path):
    assert_refused(tmp_path / "absent", "No such file")
    assert_refused(tmp_path / "model.gguf", "GGUF")
    assert_refused(tmp_path, "config.json")
    copy = editable("deepseekv4-mxfp4")
    (copy.folder / "model-00002-of-00002.safetensors").unlink()
    assert_refused(copy.folder, "model-00002-of-00002.safetensors", "No such file")
    copy.json(lambda i: i.update(weight_map={"a": "../x"}), INDEX)
    assert_refused(copy.folder, "outside the folder")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", lambda: b"{}".ljust(2**26 + 1), "the limit is 67108864"),
        ("config.json", lambda: b'{"a":[' + b"0," * 2**21 + b"0]}", "over 2097152 values"),
        ("config.json", lambda: b'{"a":' * 65, "nested over 64 deep"),
        ("config.json", lambda: "{}".encode("utf-16"), "not JSON in UTF-8"),
        (INDEX, lambda: b'{"weight_map":{' + b'"a":"b",' * (2**22 + 1), "over 4194304 tensors"),
        (INDEX, lambda: b'{"\xe9":0}', "not JSON in UTF-8"),
        (INDEX, lambda: b'{"weight_map":{"a":"/model.safetensors"}}', "outside the folder"),
        (INDEX, lambda: b'{"weight_map":{"a":"x/../../y"}}', "outside the folder"),
        (INDEX, lambda: b'{"weight_map":{"a":"model.safetensors\\u0000"}}', "not a file name"),
        (INDEX, lambda: b'{"weight_map":{"a":"model.safetensors"}}', "a: it is not in"),
        ("more.safetensors", lambda: shard(b"{" + b'"a":{},' * 2**22), "over 4194304 tensors"),
    ],
)
def test_hostile_files(editable, name, content, cause):
    folder = editable(DENSE).folder
    (folder / name).write_bytes(content())
    assert_refused(folder, cause)
    with pytest.raises(anyfp4.CheckpointError, match=cause):
        anyfp4.Checkpoint(folder)


def test_layers_that_each_claim_many_experts_take_little_memory(editable):
    def add(tensors):
        own = {key.removeprefix(Q): value for key, value in tensors.items() if key.startswith(Q)}
        own |= {".weight": own[".weight"][:1], ".weight_scale": own[".weight_scale"][:1]}
        for layer in range(5000):
            tensors |= {f"{layer}.experts.4999.w1{k}": value.clone() for k, value in own.items()}

    assert_refused(editable(DENSE).tensors(add).folder, "experts before number 4999 are missing")


def test_a_pattern_cannot_backtrack_for_ever(editable):
    copy = editable(COMPRESSED).json(quantization(ignore=["re:((.*)*)*((.*)*)*!"]))
    assert copy.open().layers == anyfp4.Checkpoint(FIXTURES / COMPRESSED).layers


def test_a_folder_in_the_hubs_cache(tmp_path):
    source, snapshot = FIXTURES / "deepseekv4-mxfp4", tmp_path / "snapshots" / "abc"
    shutil.copytree(source, tmp_path / "blobs")
    snapshot.mkdir(parents=True)
    for number, file in enumerate(list((tmp_path / "blobs").iterdir())):
        file.rename(file.with_name(str(number)))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    assert anyfp4.Checkpoint(snapshot).layers == anyfp4.Checkpoint(source).layers


def test_untidy_files_read_like_clean_ones(editable, tmp_path):
    copy = editable(SPARSE).json(lambda c: c.update(time_step_limit=[0, float("inf")], s="NaN"))
    for name in ("config.json", "hf_quant_config.json"):
        text = (copy.folder / name).read_text()
        (copy.folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    (copy.folder / "._model.safetensors").write_bytes(b"attributes")
    copy.file.symlink_to(copy.file.rename(tmp_path / "blob"))
    assert copy.open().layers == anyfp4.Checkpoint(FIXTURES / SPARSE).layers


def test_names_cannot_drive_the_terminal(editable):
    def rename(tensors):
        for key in [key for key in tensors if key.startswith(Q)]:
            tensors["\x1b[2J\x9b{}%s" + key] = tensors.pop(key)

    folder = editable(DENSE).tensors(rename).folder
    for command in (("check", "--tokens", "1"), ("plan", "--why")):
        printed = cli(*command, folder).stdout
        assert r"\x1b[2J\x9b{}%s" in printed
        assert "\x1b" not in printed and "\x9b" not in printed
