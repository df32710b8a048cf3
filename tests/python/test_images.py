"""The GPU code in the library, disassembled: a clean compile proves nothing about a body."""

import re
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from importlib.metadata import files

import anyfp4
import pytest
from conftest import FIXTURES, LIBRARY, require_image

SPARSE = FIXTURES / "qwen3moe-modelopt-nvfp4"
TILED = "4jobs.*sm120_tiled"
TMEM = "4jobs.*sm100_tmem"
TMEM_MMAS = {"UTCHMMA": 4, "UTCOMMA.4X": 1, "UTCOMMA": 1, "UTCQMMA": 1}
TCGEN05 = {"UTCOMMA.4X": 1, "UTCOMMA.2CTA.4X": 1, "UTCOMMA": 1, "UTCQMMA": 1}


def tool(name):
    (path,) = (f.locate() for f in files(f"nvidia-cuda-{name}") if f.name == name)
    return path


def run(name, *arguments, cwd=None):
    command = [tool(name), *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True).stdout


def cuobjdump(*arguments, cwd=None):
    return run("cuobjdump", *arguments, LIBRARY, cwd=cwd)


@dataclass(frozen=True)
class Function:
    name: str
    image: str
    stack_bytes: int


@cache
def functions():
    found = []
    for part in cuobjdump("-res-usage").split("arch = ")[1:]:
        for name, stack in re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", part):
            found.append(Function(name, part.split()[0], int(stack)))
    return found


def named(pattern, image=r"\w+"):
    return [f for f in functions() if re.search(pattern, f.name) and re.fullmatch(image, f.image)]


@pytest.fixture(scope="module")
def disassemble(tmp_path_factory):
    """Gives the (address, instruction) pairs of each function. It takes whole cubins, which is
    several times quicker than to name their functions."""
    folder = tmp_path_factory.mktemp("cubins")
    listings_in = cache(lambda cubin: parse(run("nvdisasm", "-c", "-ndf", cubin)))

    def disassemble(wanted):
        if wanted and not any(folder.iterdir()):
            cuobjdump("-xelf", "all", cwd=folder)
        listings = {}
        for cubin in folder.iterdir():
            image, data = cubin.suffixes[-2][1:].rstrip("af"), cubin.read_bytes()
            for function in wanted:
                if function.image.rstrip("af") == image and function.name.encode() in data:
                    listings[function] = listings_in(cubin)[function.name]
        assert set(listings) == set(wanted)
        return listings

    return disassemble


def parse(text):
    """A branch's label becomes its address, and other symbols are dropped."""
    labels = dict(re.findall(r"^(\.L_x_\d+):\n(?=(?:\S.*\n)*\s+/\*([0-9a-f]+)\*/)", text, re.M))
    text = re.sub(r"`\((\S+)\)", lambda symbol: "0x" + labels.get(symbol[1], ""), text)
    listings = {}
    for part in text.split("\n.text.")[1:]:
        lines = re.findall(r"^ +/\*([0-9a-f]+)\*/ +(.*[^ ]) ?;", part, re.M)
        listings[part[: part.index(":")]] = [(int(address, 16), line) for address, line in lines]
    return listings


def main_loops(listing):
    """The innermost loops that hold MMAs."""
    mmas = [address for address, line in listing if re.search(r"\b[HQO]G?MMA\.", line)]
    loops = []
    for end, line in listing:
        # A jump with no condition only comes back from a wait that was moved out of line.
        branch = re.search(r"(?:^@.*\bBRA\b|\bBRA\b.*\bU?P\d).*0x([0-9a-f]+)$", line)
        if branch and any(int(branch[1], 16) <= address < end for address in mmas):
            loops.append((int(branch[1], 16), end))
    return [
        [line for address, line in listing if start <= address <= end]
        for start, end in loops
        if not any(start <= a and b <= end and (a, b) != (start, end) for a, b in loops)
    ]


@pytest.mark.parametrize("gpu_name", [80, 86, 87, 89, 90, 100, 103, 110, 120, 121, 130])
def test_h2_the_planned_image_holds_every_kernel(gpu_name):
    plan = anyfp4.plan(SPARSE, gpu=f"sm_{gpu_name}", precision="a16")["layers"][0]["plans"][0]
    require_image(plan["image"])
    kind, number = re.fullmatch(r"(sm|compute)_(\d+)f?", plan["image"]).groups()
    if kind == "compute":
        assert f"sm_{number}.ptx" in cuobjdump("-lptx")
        return

    def count(prefix):
        return sum(name.startswith(prefix) for name in [plan["kernel"], *plan["rejected"]])

    # Two dtypes, two block sizes and, but for FP8 and the widest tile, two layouts. The per-slot
    # kernel has a second function for the down GEMM. SM90 has the FP8 kernels as twins.
    portable = 8 * count(("sm80_decode", "sm80_prefill", "sm80_scalar"))
    portable -= 4 * count("sm80_prefill_256x192")
    fp8 = 4 * count("sm89")
    with_fp8 = gpu_name in (90, 120, 121)
    assert len(named("8portable", f"sm_{number}f?")) == portable + with_fp8 * fp8
    assert len(named("8per_slot", f"sm_{number}f?")) == 16
    if gpu_name == 89:
        assert len(named("8portable", "sm_89")) == fp8
    if gpu_name == 90:
        # In FP8, one experts kernel serves both dtypes.
        hopper = 4 * count("sm90") - 2 * count("sm90_fp8_experts")
        assert len(named("hopper_", "sm_90a")) == hopper
    if gpu_name in (100, 103, 110):
        # Only the one for 16 bits has a function for each dtype and block size.
        assert len(named(TMEM, f"sm_{number}f?")) == count("sm100_tmem") + 3
    if gpu_name in (120, 121):
        assert len(named("5sm120", "sm_120f?")) == 2 * (count("sm120") - count("sm120_tiled"))
        assert len(named(TILED, "sm_120f?")) == count("sm120_tiled")


@pytest.mark.parametrize(
    ("built", "image", "pattern", "opcodes"),
    [
        ("sm_80", "sm_89", "8portable", {"QMMA.16832.F32.E4M3.E4M3": 8}),
        (
            "sm_120f",
            "sm_120f?",
            "5sm120",
            {
                "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X": 6,
                "OMMA.SF.16864.F32.E2M1.E2M1.E8": 6,
                "QMMA.SF.16832.F32.E2M1.E4M3.E8": 6,
            },
        ),
        (
            "sm_120f",
            "sm_120f?",
            TILED,
            {
                "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X": 2,
                "OMMA.SF.16864.F32.E2M1.E2M1.E8": 1,
                "QMMA.SF.16832.F32.E2M1.E4M3.E8": 1,
            },
        ),
        ("sm_100f", "sm_100f?", "cutlass", TCGEN05),
        ("sm_110f", "sm_110f?", "cutlass", TCGEN05),
        ("sm_100f", "sm_100f?", TMEM, TMEM_MMAS),
        ("sm_110f", "sm_110f?", TMEM, TMEM_MMAS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_h4_each_native_kernel_has_its_mma(disassemble, built, image, pattern, opcodes):
    require_image(built)
    found = defaultdict(int)
    for function, listing in disassemble(named(pattern, image)).items():
        own = {word for _, line in listing for word in re.findall(r"\b\w*MMA[\w.]*", line)}
        assert len(own) == 1, (function, own)
        found[own.pop()] += 1
    assert found == opcodes


@pytest.mark.parametrize("image", ["sm_100f", "sm_110f", "sm_120f"])
def test_h4_fp4_is_rounded_by_the_instruction(disassemble, image):
    require_image(image)
    listings = disassemble(named("quantize_blocks", f"{image}?")).values()
    assert sum(any("F2FP.SATFINITE.E2M1" in line for _, line in own) for own in listings) == 4


def test_h4_no_native_kernel_is_compiled_for_another_gpu():
    def images(pattern):
        return {function.image.rstrip("af") for function in named(pattern)}

    # SM90 has the twins.
    assert images("sm120") <= {"sm_120", "sm_90"}
    assert images(TMEM) <= {"sm_100", "sm_110", "sm_90"}
    assert images("cutlass") <= {"sm_100", "sm_110"}


def test_no_main_loop_spills(disassemble):
    assert not [
        function for function in named(f"cutlass|{TMEM}", r"sm_1\w+") if function.stack_bytes > 0
    ]
    gemms = set(named("8portable|8per_slot|hopper_|sm120"))
    # Only tests run the twins, whose MMAs are emulated. Older GPUs read Blackwell's layout only for
    # weights in place.
    gemms -= set(named("sm120", "sm_90a?"))
    gemms -= set(named("BlackwellLayout", r"sm_\d\d"))
    if not gemms:
        pytest.skip("this build has no GPU code")
    spilling = []
    # A function with no stack has no spills at all.
    for function, listing in disassemble([f for f in gemms if f.stack_bytes > 0]).items():
        if function.image == "sm_90" and any("F2FP.F16.E4M3" in line for _, line in listing):
            continue  # the twin of SM89's
        loops = main_loops(listing)
        assert loops or "scalar" in function.name, function
        if any(re.search(r"\b(LDL|STL)\b", line) for loop in loops for line in loop):
            spilling.append(function)
    assert not spilling


def test_no_wgmma_kernel_is_serialized(disassemble):
    """Short of registers, ptxas waits for every wgmma by itself, and only mentions it."""
    wanted = named("hopper_linear|hopper_experts")
    if not wanted:
        pytest.skip("this build has no code for Hopper")
    for function, listing in disassemble(wanted).items():
        assert any("GMMA" in line and "gsb0" not in line for _, line in listing), function


def test_no_copy_takes_its_cache_policy_from_an_odd_register(disassemble):
    """ptxas 13.0 can emit that, and it is an illegal instruction; see ptx/memory.cuh."""
    wanted = named("8portable|8per_slot")
    if not wanted:
        pytest.skip("this build has no GPU code")
    for function, listing in disassemble(wanted).items():
        copies = [line for _, line in listing if "LDGSTS" in line]
        assert copies and not any(re.search(r"desc\[UR\d*[13579]\]", own) for own in copies), (
            function
        )
