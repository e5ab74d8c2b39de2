from loopwright.codegen.llvm import machine
from tests.support import python


def test_compiling_again_and_again_holds_on_to_no_memory():
    job = """
        import ctypes
        from loopwright.codegen.llvm import machine
        from loopwright.target import Target
        class Heap(ctypes.Structure):
            _fields_ = [("fields", ctypes.c_size_t * 10)]
        mallinfo = ctypes.CDLL(None).mallinfo2
        mallinfo.restype = Heap
        for _ in range(2):
            for _ in range(20):
                machine.listing("define void @f() { ret void }", Target("llvm"))
            print(mallinfo().fields[7])  # the bytes in use
    """
    before, after = map(int, python(job).split())
    assert after - before < 20 * 10_000  # a pass manager that is not freed keeps about 50,000


def test_an_object_does_not_depend_on_what_was_compiled_before(monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_CACHE_MB", "0")
    triple, names = "x86_64-unknown-linux-gnu", [f"@x{n}" for n in range(50)]
    plain = "".join(f"{name} = global i64 0\n" for name in names)
    listed = ", ".join(f"ptr {name}" for name in names)
    kept = f'{plain}@llvm.used = appending global [50 x ptr] [{listed}], section "llvm.metadata"'
    first = machine.compile_glue(plain, triple)
    for _ in range(5):
        machine.compile_glue(kept, triple)
        assert machine.compile_glue(plain, triple) == first
