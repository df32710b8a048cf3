"""`generate` and `perplexity`."""

import math
import re
import shutil
import subprocess
import sys

import anyfp4
import pytest
import torch
from anyfp4.__main__ import main
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


@pytest.fixture
def folder(tiny, tmp_path):
    """Its words are w0 to w127, each with a control code behind it."""
    folder = shutil.copytree(tiny.modelopt("qwen3-moe", "NVFP4_DEFAULT_CFG"), tmp_path / "model")
    words = Tokenizer(models.WordLevel({f"w{i}\a": i for i in range(128)}, "w0\a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "w7\a {{ messages[0].content }}{% if add_generation_prompt %} w8\a{% endif %}"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    return folder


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
        (("generate", folder, "w1", "--device", "tpu"), "no device 'tpu'"),
        (("generate", tiny.plain("qwen3"), "hello"), "no tokenizer files"),
        (("generate", "/no/such/folder", "hello"), "is no folder"),
    ):
        status, _, err = run(*arguments)
        assert status == 2 and cause in err


def test_other_commands_reach_the_program():
    for argument, expected in (("--version", anyfp4.__version__), ("--help", "perplexity")):
        command = [sys.executable, "-m", "anyfp4", argument]
        assert expected in subprocess.check_output(command, text=True)
