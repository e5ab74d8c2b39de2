"""A C++ compiler checks the launch code's assumptions about the CUDA driver against `cuda.h`."""

import re
from importlib import resources
from pathlib import Path

import loopwright as lw
from loopwright.codegen.cuda import calling, driver
from loopwright.codegen.cuda.records import Launch
from loopwright.runtime import streams
from loopwright.target import gpus
from tests.cuda.stand_in import cuda_headers
from tests.support import command

PRELUDE = """
#include <cuda.h>
#include <cstddef>
#include <string_view>
#define QUOTED(name) #name
#define SYMBOL(name) std::string_view(QUOTED(name))
template <class... Params> constexpr long long widths(CUresult (*)(Params...)) {
  long long digits = 0;
  return ((digits = 10 * digits + sizeof(Params)), ..., digits);
}
"""


def assert_with_the_header(claims):
    source = PRELUDE + "".join(f"static_assert({claim});\n" for claim in claims)
    flags = ["-std=c++17", "-fsyntax-only", f"-I{cuda_headers()}"]
    command("c++", *flags, "-x", "c++", "-", input=source)


def test_each_constant_has_the_value_of_the_header():
    ours = {
        "CUDA_ERROR_OUT_OF_MEMORY": calling._OUT_OF_MEMORY,
        "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED": driver._CAPTURE_UNSUPPORTED,
        "CU_STREAM_CAPTURE_STATUS_NONE": 0,
        "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": driver._DYNAMIC_SHARED_BYTES,
        "CU_MEMPOOL_ATTR_RELEASE_THRESHOLD": driver._RELEASE_THRESHOLD,
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": gpus._MAJOR,
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": gpus._MINOR,
        "CU_EVENT_DISABLE_TIMING": streams._NO_TIMING,
        "CU_POINTER_ATTRIBUTE_CONTEXT": streams._CONTEXT,
        "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL": streams._DEVICE_ORDINAL,
        "CUDA_VERSION / 1000 * 1000": driver._OLDEST_DRIVER,
    }
    assert_with_the_header(f"{name} == {value}" for name, value in ours.items())


def test_a_launch_holds_the_parameters_of_a_kernel_node():
    extents = [f"{x}Dim{y}" for x in ("grid", "block") for y in "XYZ"] + ["sharedMemBytes"]
    places = {"func": 8 * Launch.KERNEL, "kernelParams": 8 * Launch.POINTERS}
    places |= {name: 8 * Launch.EXTENTS + 4 * n for n, name in enumerate(extents)}
    start, kind = places["func"], "CUDA_KERNEL_NODE_PARAMS"
    claims = [f"offsetof({kind}, {name}) == {n - start}" for name, n in places.items()]
    assert_with_the_header([*claims, f"sizeof({kind}) == {8 * Launch.VALUES - start}"])


def test_the_native_entry_asks_what_it_means_to_of_a_pointer():
    source = (resources.files("loopwright.codegen.llvm") / "native" / "device.ll").read_text()
    (listed,) = re.findall(r"@pointer_attributes = .*\] \[(.*)\]", source)
    (on_device,) = re.findall(r"%is_on_device = icmp eq i32 %kind, (\d+)", source)
    names = ("CONTEXT", "DEVICE_ORDINAL", "MEMORY_TYPE")
    pairs = zip(names, re.findall(r"i32 (\d+)", listed), strict=True)
    assert_with_the_header(
        [
            *(f"CU_POINTER_ATTRIBUTE_{name} == {number}" for name, number in pairs),
            f"CU_MEMORYTYPE_DEVICE == {on_device}",
            "widths(cuPointerGetAttributes) == 4888",
        ]
    )


def test_each_symbol_is_the_version_that_a_c_program_would_call():
    """The driver also keeps an old cuMemAlloc, whose sizes have 32 bits."""
    texts = (path.read_text() for path in Path(lw.__file__).parent.rglob("*.py"))
    names = {name for text in texts for name in re.findall(r'"(cu[A-Z]\w+)"', text)}
    assert {"cuMemAlloc_v2", "cuEventRecord"} <= names
    assert_with_the_header(f'SYMBOL({re.sub("_v.$", "", x)}) == "{x}"' for x in names)


def test_each_native_call_passes_arguments_of_the_declared_widths():
    pattern = r"(%\S+) = load ptr, ptr @(cu\w+)\.at\n.*call i32 \1\((.*)\)"
    calls = re.findall(pattern, source := driver.runtime_source())
    assert len(calls) == len(re.findall(r"load ptr, ptr @cu\w+\.at", source)) > 20
    widths = {"i32": "4", "i64": "8", "ptr": "8"}
    passed = [(name, [widths[x] for x in re.findall(r"(\w+) \S", args)]) for _, name, args in calls]
    assert_with_the_header(f"widths({name}) == {''.join(own) or 0}LL" for name, own in passed)
