"""`generate` and `perplexity`."""

import math
import re
import shutil
import subprocess
import sys

import anyfp4
import cases
import pytest
import torch
from anyfp4.__main__ import main
from conftest import Editable
from tiny_models import write_tokenizer


@pytest.fixture
def folder(tiny, tmp_path):
    source = tiny.modelopt("qwen3-moe", "NVFP4_DEFAULT_CFG")
    return write_tokenizer(shutil.copytree(source, tmp_path / "model"))


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["anyfp4", *map(str, arguments)])
        return main(), *capsys.readouterr()

    return run


@pytest.mark.parametrize(("options", "prompt"), [((), [7, 5, 8]), (("--raw",), [5])])
def test_generate_prints_the_models_answer(folder, run, device, options, prompt):
    options += ("--max-new-tokens", 6, "--temperature", 0, "--device", device)
    status, out, err = run("generate", folder, "w5\a", *options)
    model = anyfp4.from_pretrained(folder, device)
    answer = model.generate(torch.tensor([prompt], device=device), max_new_tokens=6)[
        0, len(prompt) :
    ]
    assert (status, out.split()) == (0, [f"w{token}\\x07" for token in answer.tolist()])
    assert re.search(rf"{len(prompt)} prompt tokens .* tokens/s on {device}", err)


def test_perplexity_predicts_each_token_once(folder, run, tmp_path):
    tokens = torch.arange(3, 14)
    text = tmp_path / "text"
    text.write_text("\n".join(f"w{token}\a" for token in tokens), "utf-8-sig", newline="\r\n")
    status, out, _ = run(
        "perplexity", folder, text, "--window", 4, "--precision", "a16,a8", "--device", "cpu"
    )
    model = anyfp4.from_pretrained(folder, "cpu")
    windows = [tokens[None, first : first + 5] for first in (0, 4, 8)]
    total = sum(model(own, labels=own).loss * (own.numel() - 1) for own in windows)
    found = re.findall(r"perplexity (\S+) at (\w+), over 10 tokens", out)
    assert status == 0 and [precision for _, precision in found] == ["a16", "a8"]
    assert float(found[0][0]) == pytest.approx(math.exp(total / 10), rel=2**-8)


def test_bad_input_exits_with_2(folder, run, tiny, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "binary").write_bytes(b"\xff\xfe\x00")
    for arguments, cause in (
        (("perplexity", folder, tmp_path / "empty"), "fewer than two tokens"),
        (("perplexity", folder, tmp_path / "binary"), "not UTF-8"),
        (("perplexity", folder, tmp_path / "missing"), "No such file"),
        (("generate", folder, "", "--raw"), "the prompt is empty"),
        (("generate", folder, "caf\udce9"), "the prompt is not UTF-8"),
        (("generate", folder, "w1", "--device", "tpu"), "no device 'tpu'"),
        (("generate", tiny.plain("qwen3"), "hello"), "no tokenizer files"),
        (("generate", "/no/such/folder", "hello"), "is no folder"),
    ):
        status, _, err = run(*arguments)
        assert status == 2 and cause in err


def truncate(copy):
    copy.file.write_bytes(copy.file.read_bytes()[:-9])


NORM = "model.norm.weight"


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (truncate, "truncated"),
        (cases.config(hidden_size="64"), "hidden_size"),
        (cases.config(rms_norm_eps="small"), "rms_norm_eps"),
        (cases.without(NORM), f"missing, such as {NORM}"),
        (cases.tensors(lambda own: own[NORM][3].fill_(torch.nan)), "holds a NaN"),
    ],
)
def test_a_damaged_model_exits_with_2(folder, run, tiny, tmp_path, quantized, change, cause):
    copy = Editable(folder if quantized else tiny.plain("qwen3"), tmp_path / "damaged")
    write_tokenizer(copy.folder)
    change(copy)
    (tmp_path / "text").write_text("w4\a w5\a w6\a")
    for command, text in (("generate", "w5\a"), ("perplexity", tmp_path / "text")):
        status, out, err = run(command, copy.folder, text, "--device", "cpu")
        assert (status, out) == (2, "") and cause in err and str(copy.folder) in err


def test_a_tiny_temperature_is_greedy(folder, run):
    options = ("generate", folder, "w5\a", "--max-new-tokens", 4, "--temperature")
    assert run(*options, 1e-45)[:2] == (0, run(*options, 0)[1])


def test_an_untidy_16_bit_model_runs_and_cannot_drive_the_terminal(tiny, tmp_path):
    copy = Editable(tiny.plain("qwen3"), tmp_path / "model")
    copy.tensors(lambda own: own.update({"\x1b[2J.weight": torch.ones(1)}))
    for file in write_tokenizer(copy.folder).glob("*.json"):
        file.write_text(file.read_text(), "utf-8-sig")
    command = [sys.executable, "-m", "anyfp4", "generate", copy.folder, "w5\a"]
    result = subprocess.run([*command, "--max-new-tokens", "2"], capture_output=True, text=True)
    assert result.returncode == 0 and len(result.stdout.split()) == 2
    assert "\x1b[2J" not in result.stderr


def test_output_that_cannot_be_written_is_an_error(folder):
    generate = ["generate", folder, "w5\a", "--max-new-tokens", "1"]
    for arguments in (["--version"], ["support"], ["plan", folder], ["generate", "-h"], generate):
        with open("/dev/full", "w") as full:
            command = [sys.executable, "-m", "anyfp4", *arguments]
            result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
        assert result.returncode == 2 and "No space left" in result.stderr, arguments
        assert "Traceback" not in result.stderr


def test_other_commands_reach_the_program():
    for argument, expected in (("--version", anyfp4.__version__), ("--help", "perplexity")):
        command = [sys.executable, "-m", "anyfp4", argument]
        assert expected in subprocess.check_output(command, text=True)
