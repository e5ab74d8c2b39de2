"""A library lives for as long as something can call it, and no longer."""

import loopwright as lw
from loopwright import ops, te
from tests.support import integers, python


def test_a_dropped_library_gives_back_its_threads_its_file_and_its_memory(tmp_path):
    X = te.placeholder((1, 600))
    for version in range(2):
        weights = te.constant(integers(600, 600) * 0 + version)
        module = lw.compile([X, ops.dense(X, weights)], name="f", threads=2)
        module.export_library(tmp_path / f"lib{version}.so")
    job = """
        import gc, os, pickle
        from pathlib import Path
        import numpy as np
        import loopwright as lw
        def held():
            counts = [len(os.listdir(f"/proc/self/{x}")) for x in ("fd", "task")]
            return [*counts, "/library.so" in Path("/proc/self/maps").read_text()]
        gc.disable()
        x, y, before = np.ones((1, 600), "f4"), np.ones((1, 600), "f4"), held()
        for version in (0, 1, 0, 1):
            module = lw.runtime.load_module(f"lib{version}.so")
            others = [module["f"], module.with_threads(3), pickle.loads(pickle.dumps(module))]
            timer = module.time_evaluator(number=1)
            del module
            while others:
                assert (others.pop()(x) == 600 * version).all()
            timer(x, y)
            assert (y == 600 * version).all() and all(a > b for a, b in zip(held(), before))
            del timer
            print(held() == before)
    """
    assert python(job, cwd=tmp_path).split() == ["True"] * 4


def test_libraries_come_and_go_in_several_threads_and_in_a_forks_child(tmp_path):
    X = te.placeholder((1 << 16,))
    s = te.create_schedule((Y := te.compute(X.shape, lambda i: X[i] + 1)).op)
    s[Y].parallel(Y.op.axis[0])
    lw.build(s, [X, Y], name="f").export_library(tmp_path / "lib.so")
    job = """
        import os
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np
        import loopwright as lw
        x = np.ones(1 << 16, "f4")
        def is_right(_):
            return (lw.runtime.load_module("lib.so")(x, threads=2) == 2).all()
        with ThreadPoolExecutor(4) as pool:
            print(all(pool.map(is_right, range(200))))
        (module := lw.runtime.load_module("lib.so"))(x, threads=2)
        if not os.fork():
            del module
            os._exit(0 if is_right(0) else 1)
        print(os.wait()[1])
    """
    assert python(job, cwd=tmp_path).split() == ["True", "0"]
