"""The numbers and lists in the manual are those of the code."""

import pkgutil
import re
import tomllib

import pytest

import loopwright as lw
from tests.support import ROOT

SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


def page(name):
    return " ".join((ROOT / "docs" / f"{name}.md").read_text().split())


def part(name, start, end):
    """The names in code, in one part of a page."""
    return set(re.findall(r"`([\w.]+)`", page(name).split(start, 1)[1].split(end, 1)[0]))


def written(number):
    if isinstance(number, int) and number > 2**32:
        return "2" + str(number.bit_length() - 1).translate(SUPERSCRIPTS)
    return f"{number:,}"


NUMBERS = [
    ("limits", "dimensions of a tensor | {} |", "ir.limits.MAX_RANK"),
    ("limits", "elements of a tensor | {} |", "ir.limits.MAX_ELEMENTS"),
    ("limits", "inlined into it | {} |", "ir.limits.MAX_NODES"),
    ("limits", "nested loops | {} |", "ir.limits.MAX_LOOP_DEPTH"),
    ("limits", "writes out | {} |", "ir.limits.MAX_UNROLLED_STORES"),
    ("limits", "temporary buffer | {} |", "ir.limits.MAX_BUFFER_BYTES"),
    ("limits", "axes of an intrinsic | {} |", "ir.limits.MAX_INTRINSIC_AXES"),
    ("limits", "of one load in it | {} |", "ir.limits.MAX_INTRINSIC_TILE"),
    ("limits", "as one vector | {} |", "ir.limits.MAX_VECTOR_TILE"),
    ("limits", "threadIdx.z | {};", "target.gpus.MAX_THREADS"),
    ("limits", "| tuning log | {} |", "autotune.database.records.FORMAT_VERSION"),
    ("limits", "| program | {} |", "ir.program.FORMAT_VERSION"),
    ("limits", "| exported library | {} |", "runtime.signature.FORMAT_VERSION"),
    ("limits", "is not replayed | {} |", "transforms.jit.replayed.sandbox.MAX_ITEMS"),
    ("limits", "that one function keeps | {} |", "transforms.jit.tiers.MAX_REPLAYS"),
    ("primitives", "loop of up to {},", "schedule.primitives.stage.MAX_REDUCED_LANES"),
    ("ops", "a `cumsum` of over {} terms", "ops.definitions.precision._SHORT_RUN"),
    ("ops", "a row of over {} elements", "ops.tensors.reductions._SHORT_ROW"),
    ("deployment", "its size, {} by default", "cache._DEFAULT_MEGABYTES"),
    ("models", "from opset 11 to {} ", "bridges.onnx.converters.registry.NEWEST_OPSET"),
    ("models", "frames over {} |", "bridges.onnx.converters.fourier._MAX_MATMUL_FRAME"),
    ("models", "at about {} s each", "graph.compile.tuning._SECONDS_EACH"),
    ("models", "The {} most recent are kept", "bridges.onnx.running.MAX_VARIANTS"),
]


@pytest.mark.parametrize(("name", "phrase", "constant"), NUMBERS)
def test_a_number_is_that_of_the_code(name, phrase, constant):
    assert phrase.format(written(pkgutil.resolve_name(f"loopwright.{constant}"))) in page(name)


def test_the_tolerances_are_those_of_the_code():
    stated = re.findall(r"(\de-\d+) for (b?float\d+)", page("tuning"))
    real = pkgutil.resolve_name("loopwright.driver.case._TOLERANCES")
    assert {dtype: float(number) for number, dtype in stated} == real


def test_the_shared_memory_is_that_of_each_architecture():
    row = "64 KiB on sm_75, 163 on sm_80 and sm_87, 227 on sm_90 to sm_110, else 99"
    sizes = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 110: 227, 120: 99}
    assert row in page("limits")
    for arch, size in sizes.items():
        assert lw.target.Target(f"cuda -arch=sm_{arch}").gpu.shared_bytes == size << 10


def test_the_listed_functions_exist():
    functions = part("language", "The functions are", "`te.const")
    assert functions <= set(lw.te.__all__)
    assert all(getattr(lw.tir, name) is getattr(lw.te, name) for name in functions)
    assert part("models", "| kind | functions |", "`graph.eval") <= {*lw.graph.__all__, "te"}


def test_the_table_of_packages_has_the_layers_in_their_order():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    depths = {name: n for n, layer in enumerate(layers) for name in layer.split(" | ")}
    cells = re.findall(r"^\| (`[^|]+)", (ROOT / "docs" / "architecture.md").read_text(), re.M)
    listed = re.findall(r"`(\w+)`", "".join(cells))
    assert set(listed) == set(depths) - {"__main__"}
    assert listed == sorted(listed, key=depths.get)


def test_the_table_of_folders_has_the_layers_of_each_large_package():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    cells = re.findall(r"^\| (`[^|]+)", (ROOT / "docs" / "architecture.md").read_text(), re.M)
    inner = [x for x in contracts["contracts"][1:] if x["type"] == "layers"]
    wanted = [
        f"{package}/{name}/"
        for contract in inner
        for package in [contract["containers"][0].removeprefix("loopwright.")]
        for layer in contract["layers"]
        for name in layer.split(" | ")
        if (ROOT / "loopwright" / package / name / "__init__.py").exists()
    ]
    assert re.findall(r"`(\w+/\w+/)`", "".join(cells)) == wanted
