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
