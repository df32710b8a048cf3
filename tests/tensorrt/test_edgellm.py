"""`anyfp4.edgellm` with Edge-LLM's own wheel. Each test has a process, and so a registry."""

import os
import subprocess
import sys

import pytest
from anyfp4.edgellm import LIBRARY

STOCK = os.environ["ANYFP4_EDGELLM_PLUGIN"]

# The wheel takes only the machines that it lists, so it is told that this is one.
PRELUDE = """
import anyfp4.edgellm
from tensorrt_edgellm._native import detect
detect._platform_probe = lambda _: ("os-release", "ubuntu:22.04")
detect._cuda_device_sms = lambda: (80,)

def ours():
    from experimental.builder.ops.backend import Net
    names = ("nvfp4_moe", "nvfp4_moe_sm12x", "attention")
    fields = {name: [own.name for own in Net._creator(name).field_names] for name in names}
    return [name for name in names if "precision" in fields[name]]
"""

# As far as the builder gets without a network to build.
BUILD = """
from experimental.builder import cli
cli._resolve_build_selection = lambda arguments: (type("Bundle", (), {"root_model_type": ""}), ())
cli._build_plan = lambda *_: print(ours()) or []
import sys
sys.argv[1:] = ["build", "--model-dir", "model", "--engine-dir", "engine", *sys.argv[1:]]
"""
BOTH = "['nvfp4_moe', 'nvfp4_moe_sm12x']"


def run(code, *arguments, **variables):
    env = {name: own for name, own in os.environ.items() if name != "ANYFP4_EDGELLM_PLUGIN"}
    command = [sys.executable, "-c", PRELUDE + code, *arguments]
    return subprocess.run(command, env=env | variables, capture_output=True, text=True)


def output_of(code, *arguments, **variables):
    result = run(code, *arguments, **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_nothing_changes_until_it_is_asked_for():
    assert output_of(BUILD + "cli.main(sys.argv[2:])").startswith("[]")


@pytest.mark.parametrize("variables", [{}, {"EDGELLM_PLUGIN_PATH": str(LIBRARY)}])
def test_the_builder_and_the_runtime_get_our_plugins(variables):
    code = """
anyfp4.edgellm.main()
from tensorrt_edgellm._native import load
load._import_extension = lambda path: None  # It links TensorRT's builder.
load.load_runtime()
print(ours())
"""
    assert output_of(BUILD + code, **variables).count(BOTH) == 2


def test_a_source_checkout_names_its_library():
    without_wheel = """
from tensorrt_edgellm._native import load, select
load.load_manifest = lambda path: select.load_manifest(path.with_name("absent.json"))
"""
    code = without_wheel + BUILD + "sys.exit(anyfp4.edgellm.main())"
    result = run(code)
    assert result.returncode == 2 and "set ANYFP4_EDGELLM_PLUGIN" in result.stderr
    assert BOTH in output_of(code, "--plugin-path", STOCK, ANYFP4_EDGELLM_PLUGIN=STOCK)


def test_the_server_keeps_our_engines_apart(tmp_path):
    code = f"""
from experimental.server.runtime.engine_build import BuildOptions, bundle_cache_path
for _ in range(3):
    print(bundle_cache_path("{tmp_path}", "{tmp_path}", BuildOptions()))
    anyfp4.edgellm.install()
"""
    stock, ours, again = output_of(code).splitlines()
    assert stock != ours == again


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("import tensorrt_edgellm; tensorrt_edgellm.__version__ = '0.12.0'", "0.11.x, not 0.12.0"),
        ("anyfp4.edgellm.LIBRARY /= 'absent'", "TENSORRT_INCLUDE_DIR"),
        ("import os; os.environ['ANYFP4_EDGELLM_PLUGIN'] = 'libm.so.6'", "not Edge-LLM's plugin"),
    ],
)
def test_what_cannot_work_says_why(change, cause):
    result = run(f"{change}\n{BUILD}sys.exit(anyfp4.edgellm.main())")
    assert result.returncode == 2 and cause in result.stderr and "Traceback" not in result.stderr
