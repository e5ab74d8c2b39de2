"""A C compiler checks the runtime's assumptions about CPython, NumPy, DLPack and glibc."""

import re
import sysconfig
from importlib import resources, util
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from loopwright.codegen.export import cpu_dispatch
from loopwright.codegen.llvm import machine
from loopwright.codegen.llvm.context import Context
from loopwright.runtime import dlpack, elf, entry, loader, streams
from loopwright.target import cpus
from tests.support import command, compiler

PYTHON_HEADERS = sysconfig.get_path("include")


def assert_in_c(headers, claims, *flags, cc="cc"):
    lines = [f"#include <{name}>" for name in (*headers, "stddef.h", "stdint.h")]
    lines += [f'_Static_assert({claim}, "{claim}");' for claim in claims]
    command(cc, "-fsyntax-only", "-D_GNU_SOURCE", *flags, "-x", "c", "-", input="\n".join(lines))


def native(part):
    return (resources.files("loopwright.codegen.llvm") / "native" / f"{part}.ll").read_text()


def llvm_layout(part, name):
    """The offset and the size of each field of a structure in the native runtime."""
    (definition,) = re.findall(
        rf"^%{name} = type {{.*?}}", re.sub(";.*", "", native(part)), re.M | re.S
    )
    module = llvm.parse_assembly(f"{definition}\n@x = global %{name} zeroinitializer")
    struct = module.get_global_variable("x").global_value_type
    data = machine.target_machine(llvm.get_process_triple()).target_data
    fields = enumerate(struct.elements)
    return [(data.get_element_offset(struct, n), data.get_abi_size(x)) for n, x in fields]


def ctypes_layout(struct):
    return [(getattr(struct, x).offset, getattr(struct, x).size) for x, _ in struct._fields_]


def fields_are(struct, names, layout, start=0):
    return [
        f"offsetof({struct}, {name}) == {start} + {offset} "
        f"&& sizeof((({struct} *)0)->{name}) == {size}"
        for name, (offset, size) in zip(names.split(), layout, strict=True)
    ]


def has_type(function, signature):
    result, params = signature.split("(")
    return f"_Generic(&{function}, {result}(*)({params}: 1, default: 0)"


def test_cpython_is_as_the_native_entry_takes_it():
    signatures = [
        "char *(PyObject *)",
        "long long (PyObject *)",
        "double (PyObject *)",
        "PyObject *(long)",
        "PyObject *(void)",
        "void (void)",
        "PyThreadState *(void)",
        "void (PyThreadState *)",
    ]
    stored = re.findall(r"store ptr %f\d, ptr @(\w+)", native("python"))
    assert tuple(stored) == entry._CPYTHON
    method = ctypes_layout(entry._MethodDef)
    claims = [
        *(has_type(*pair) for pair in zip(stored, signatures, strict=True)),
        has_type("PyCFunction_NewEx", "PyObject *(PyMethodDef *, PyObject *, PyObject *)"),
        has_type("PyCapsule_IsValid", "int (PyObject *, const char *)"),
        has_type("PyCapsule_GetPointer", "void *(PyObject *, const char *)"),
        *fields_are("PyMethodDef", "ml_name ml_meth ml_flags ml_doc", method),
        "_Generic((_PyCFunctionFast)0, PyObject *(*)(PyObject *, PyObject *const *, long): 1)",
        f"METH_FASTCALL == {entry._METH_FASTCALL}",
        f"sizeof(PyObject) == {object.__basicsize__}",
        "offsetof(PyObject, ob_type) == sizeof(PyObject) - 8 && sizeof(long) == 8",
    ]
    assert_in_c(["Python.h"], claims, f"-I{PYTHON_HEADERS}")


def test_numpys_arrays_are_as_the_native_entry_reads_them():
    array, dtype = llvm_layout("python", "array"), llvm_layout("python", "dtype")
    header, names = "sizeof(PyObject)", "data nd dimensions strides base descr flags"
    (big_endian,) = re.findall(r"%byte_order, (\d+)", native("python"))
    (writeable,) = re.findall(r"%writeable = and i64 %kind, (\d+)", native("python"))
    claims = [
        *fields_are("PyArrayObject_fields", names, array, header),
        *fields_are("PyArray_Descr", "typeobj kind type byteorder", dtype, header),
        f"NPY_ARRAY_C_CONTIGUOUS == {entry._C_CONTIGUOUS} && NPY_ARRAY_ALIGNED == {entry._ALIGNED}",
        f"NPY_ARRAY_WRITEABLE == {entry._WRITEABLE} && NPY_ARRAY_WRITEABLE == {writeable}",
        f"NPY_BIG == {big_endian} && sizeof(npy_intp) == 8",
    ]
    headers = ["Python.h", "numpy/ndarraytypes.h"]
    assert_in_c(headers, claims, f"-I{PYTHON_HEADERS}", f"-I{np.get_include()}")


def test_dlpacks_tensors_are_as_the_runtime_reads_them():
    names = "data device ndim dtype.code dtype.bits dtype.lanes shape strides byte_offset"
    managed = ctypes_layout(dlpack._DLManagedTensorVersioned)
    codes = {name: code for code, name in dlpack._KINDS.items()} | {"bool": dlpack._BOOL}
    devices = ("CUDA", "CUDAManaged", "CPU", "CUDAHost", "ROCMHost")
    numbers = (*dlpack.ON_A_GPU, *dlpack._ON_THE_HOST)
    claims = [
        *fields_are("DLTensor", names, ctypes_layout(dlpack._DLTensor)),
        *fields_are(
            "DLManagedTensorVersioned", "version manager_ctx deleter flags dl_tensor", managed
        ),
        "offsetof(DLManagedTensor, dl_tensor) == 0 && offsetof(DLPackVersion, major) == 0",
        f"DLPACK_MAJOR_VERSION == {dlpack._VERSION[0]}",
        f"DLPACK_FLAG_BITMASK_READ_ONLY == {dlpack._READ_ONLY}",
        f"DLPACK_FLAG_BITMASK_IS_COPIED == {dlpack._IS_COPIED}",
        *(f"kDL{x.title().replace('Uint', 'UInt')} == {code}" for x, code in codes.items()),
        *(f"kDL{name} == {number}" for name, number in zip(devices, numbers, strict=True)),
    ]
    torch = Path(util.find_spec("torch").origin).parent
    assert_in_c(["ATen/dlpack.h"], claims, f"-I{torch / 'include'}")


def test_the_c_library_is_as_the_thread_pool_and_the_loader_take_it():
    words = dict(re.findall(r"@(mutex|wakeup) = internal global \[(\d+) x i64\]", native("pool")))
    (clock,) = re.findall(r"call i32 @clock_gettime\(i32 (\d+)", native("pool"))
    (advice,) = re.findall(r"call i32 @madvise\(.*i32 (\d+)\)", native("workspace"))
    (flags,) = re.findall(r"call ptr @dlopen\(.*i32 (\d+)\)", native("affinity"))
    machines = {name: number for number, name in elf.ARCHITECTURES.items()}
    claims = [
        f"sizeof(pthread_mutex_t) <= 8 * {words['mutex']} && _Alignof(pthread_mutex_t) <= 8",
        f"sizeof(pthread_cond_t) <= 8 * {words['wakeup']} && _Alignof(pthread_cond_t) <= 8",
        f"sizeof(pthread_t) == 8 && CLOCK_MONOTONIC == {clock} && MADV_HUGEPAGE == {advice}",
        *fields_are("struct timespec", "tv_sec tv_nsec", [(0, 8), (8, 8)]),
        f"RTLD_DI_LINKMAP == {loader._LINK_MAP} && offsetof(struct link_map, l_addr) == 0",
        f"ET_DYN == {elf._SHARED_OBJECT} && DT_SONAME == {elf._SONAME}",
        f"(RTLD_LAZY | RTLD_NOLOAD) == {flags}",
        *(f"EM_{name.upper()} == {number}" for name, number in machines.items()),
    ]
    headers = ["pthread.h", "time.h", "sys/mman.h", "dlfcn.h", "link.h", "elf.h"]
    for arch in machines:
        assert_in_c(headers, claims, cc=compiler(arch))


def test_each_feature_is_looked_for_in_the_bit_that_cpuid_reports_it_in():
    spellings = {"cx16": "CMPXCHG16B", "sahf": "LAHF_LM", "lzcnt": "ABM"}
    claims = [
        f"bit_{spellings.get(name, name.upper().replace('.', '_'))} == 1u << {bit}"
        for name, ((_, bit), *_) in cpu_dispatch._BITS.items()
    ]
    assert_in_c(["cpuid.h"], claims, cc=compiler("x86_64"))


def test_each_arm_feature_is_looked_for_in_the_bit_that_linux_reports_it_in():
    macros = {"neon": "_ASIMD", "dotprod": "_ASIMDDP", "i8mm": "2_I8MM", "bf16": "2_BF16"}
    claims = [
        f"AT_HWCAP{macros[name].partition('_')[0]} == {key} && HWCAP{macros[name]} == 1u << {bit}"
        for name, (key, bit) in cpus.HWCAP_BITS.items()
    ]
    assert_in_c(["sys/auxv.h"], claims, cc=compiler("aarch64"))


def test_python_and_the_native_runtime_agree_on_the_driver():
    assert llvm_layout("device", "driver")[-1] == ctypes_layout(streams._Driver)[-1]


def test_generated_code_and_the_native_runtime_agree_on_the_context():
    assert llvm_layout("context", "context") == [(8 * word, 8) for word in Context]
