import copy
import functools
import math
import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import loopwright as lw
from loopwright import graph as G
from loopwright.autotune.database.records import Log
from loopwright.autotune.measure import parallel
from loopwright.autotune.measure.pool import worker_pool
from loopwright.driver.artifacts import KernelArtifact
from loopwright.graph.compile import memory
from loopwright.graph.compile.kernels import KernelCompiler
from tests.graph.support import (
    assert_close,
    compiled_matches,
    encoder_layer,
    graph_of,
    normal,
    residual_network,
)


def test_a_convolutional_network_and_an_encoder_layer_run():
    compiled_matches(residual_network(), normal(2, 3, 10, 10))
    compiled_matches(encoder_layer(), normal(2, 7, 16))


def layers(x):
    for _ in range(6):
        x = G.tanh(x @ (normal(32, 32) / 6) + normal(32))
    return x


def test_identical_kernels_compile_once_and_keep_their_own_weights(monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_CACHE_MB", "0")
    names, build = [], KernelArtifact.of
    monkeypatch.setattr(
        KernelArtifact, "of", lambda x, *a: names.append(x.kernel.name) or build(x, *a)
    )
    executable = compiled_matches(layers, normal(8, 32))
    assert names.count("kernel") == 1
    (row,) = executable.profile().rows
    assert row.calls == 6 and row.seconds > 0 and "product" in repr(executable.profile())
    assert executable.arena_bytes == executable.peak_live_bytes == 2 * 8 * 32 * 4


def test_kernels_that_differ_in_where_a_slice_starts_are_one_program():
    executable = compiled_matches(lambda x: [G.exp(x[::-1, n]) for n in range(4)], normal(3, 4, 5))
    assert [row.calls for row in executable.profile().rows] == [4]


def test_a_map_overwrites_the_value_that_it_is_the_last_to_read():
    def function(x):
        y = G.cumsum(x, 0)
        return G.cumsum(G.sin(y) * y, 0)

    assert compiled_matches(function, normal(16, 33)).arena_bytes == 16 * 33 * 4


def test_a_value_that_is_read_elsewhere_or_later_is_not_overwritten():
    def function(x):
        y = G.cumsum(x, 0)
        z = G.cumsum(G.transpose(y) + y, 0)
        return G.cumsum(z + 1, 0) + z

    compiled_matches(function, normal(40, 40))


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 9), st.integers(0, 4)), max_size=25))
def test_values_that_live_at_once_never_share_a_byte(values):
    lives = {n: memory.Lifetime(size, a, a + b) for n, (size, a, b) in enumerate(values)}
    arena = memory.plan(lives)
    for step in range(14):
        used = np.zeros(arena.bytes, int)
        for n in (n for n, life in lives.items() if life.first <= step <= life.last):
            assert arena.offsets[n] % 64 == 0 and arena.offsets[n] + lives[n].bytes <= arena.bytes
            used[arena.offsets[n] :][: lives[n].bytes] += 1
        assert used.max(initial=0) <= 1 and used.sum() <= arena.peak


def test_each_output_is_an_array_of_its_own():
    def function(x):
        return x, (y := x + 1), y, G.reshape(y, -1), np.ones(2, "int8"), x[:0]

    results = compiled_matches(function, x := normal(2, 3)).run([x])
    arrays = [x, *results]
    assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])


def test_a_large_output_is_reused_only_once_nothing_refers_to_it():
    executable = graph_of(G.negative, x := normal(256, 256)).compile()
    (first,) = executable.run([x])
    address, row, tensor = first.ctypes.data, first.T[3][::2], torch.from_numpy(first[5])
    del first
    for _ in range(3):
        assert executable.run([x + 1])[0].ctypes.data != address
    assert_close(row, -x.T[3][::2])
    del row
    executable.run([x + 1])
    assert_close(tensor.numpy(), -x[5])
    del tensor
    assert executable.run([x])[0].ctypes.data == address


def test_inputs_may_be_strided_or_of_other_libraries_and_wrong_ones_are_named():
    executable = graph_of(G.exp, x := normal(2, 3)).compile()
    for given_ in (np.asfortranarray(x), x.astype(">f4"), torch.tensor(x)):
        assert_close(*executable.run({"x0": given_}), np.exp(x))
    for inputs, message in (
        ({"x": x}, r"the inputs \(x0\), got x\."),
        (x, "got ndarray"),
        ([x.T], r"x0.*shape \(2, 3\)"),
        ([x.astype("f8")], "x0.*float32"),
    ):
        with pytest.raises(lw.LoopwrightError, match=message):
            executable.run(inputs)


def test_threads_may_run_one_executable_at_once():
    graph = graph_of(layers, normal(8, 32))
    executable, batches = graph.compile(), [[normal(8, 32)] for _ in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for inputs, results in zip(batches, pool.map(executable.run, batches), strict=True):
            assert_close(*results, *graph.evaluate(inputs))


def test_a_host_step_runs_between_segments_and_stops_an_export(tmp_path):
    def function(x):
        types = [((3,), "float32"), ((3, 3), "float32")]
        values, vectors = G.host(np.linalg.eigh, [x @ G.transpose(x)], types)
        return vectors * values @ G.transpose(vectors), values

    executable = graph_of(function, x := normal(3, 4)).compile()
    assert_close(executable.run([x])[0], x @ x.T)
    with pytest.raises(lw.LoopwrightError, match=r"runs in Python.*eigh"):
        executable.export_library(tmp_path / "libf.so")
    with pytest.raises(lw.LoopwrightError, match=r"must return float32\[2\]"):
        graph_of(lambda x: G.host(np.sort, [x], [((2,), "float32")]), x).compile().run([x])


@pytest.mark.parametrize("target", ["llvm", "llvm -mcpu=multi"])
def test_an_exported_model_runs_from_c_and_from_python(tmp_path, target):
    x = G.input("x */ int", (8, 32))
    graph, value = G.Graph([x], {"重み": layers(x)}), normal(8, 32)
    graph.compile(target).export_library(tmp_path / "libnet.so", name="net")
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "libnet.h"\nint main(void) { float x[256], y[256];'
        "return !fread(x, sizeof x, 1, stdin) || net(x, y) || !fwrite(y, sizeof y, 1, stdout); }"
    )
    subprocess.run(["cc", "main.c", "./libnet.so", "-o", "main"], cwd=tmp_path, check=True)
    done = subprocess.run("./main", cwd=tmp_path, input=value.tobytes(), capture_output=True)
    (wanted,) = graph.evaluate([value])
    assert_close(np.frombuffer(done.stdout, "float32").reshape(8, 32), wanted)
    assert_close(lw.runtime.load_module(tmp_path / "libnet.so")(value), wanted)


def test_tuning_searches_each_distinct_kernel_once_and_compile_finds_it(tmp_path):
    graph, log = graph_of(layers, x := normal(8, 32)), tmp_path / "log.jsonl"
    tuning = graph.tune(seconds=None, trials=8, log=log, progress=False)
    assert (tuning.kernels, tuning.trials) == (1, 8)
    executable = graph.compile(log=log)
    (row,) = executable.profile().rows
    assert row.is_tuned and {x.task.workload for x in Log(log).read()} == {row.key}
    assert_close(*executable.run([x]), *graph.evaluate([x]))


def test_kernels_that_share_a_winograd_schedule_keep_their_own_weights(tmp_path):
    def network(x):
        for _ in range(3):
            x = G.tanh(G.conv(x, normal(8, 8, 3, 3) / 8, padding=1))
        return G.sum(x, 1)

    graph, log = graph_of(network, x := normal(1, 8, 8, 8)), Log(tmp_path / "log.jsonl")
    graph.tune(seconds=None, trials=8, log=log.path, exact=False, progress=False, inputs=[x])
    log.rewrite(lambda records: [x for x in records if x.recipe.winograd])
    assert not any(row.is_tuned for row in graph.compile(log=log.path).profile().rows)
    executable = graph.compile(log=log.path, exact=False)
    assert any(row.is_tuned for row in executable.profile().rows)
    assert_close(*executable.run([x]), *graph.evaluate([x]))


@pytest.mark.parametrize("megabytes", ["0", "64"])
def test_kernels_from_other_processes_get_their_own_weights(monkeypatch, megabytes):
    def function(x):
        return [G.relu(x @ normal(8, n)) for n in (1, 2, 3, 3, 24, 24)]

    def in_a_worker(jobs):
        with worker_pool(1, parallel.CompileWorker, (), {}) as ([worker], _):
            yield from enumerate([worker.call(300, math.inf, "run", job) for job in jobs])

    monkeypatch.setenv("LOOPWRIGHT_CACHE_MB", megabytes)
    monkeypatch.setattr(parallel, "results", in_a_worker)
    monkeypatch.setattr(KernelArtifact, "of", None)  # nothing is built here
    graph = graph_of(function, x := normal(4, 8))
    for got, wanted in zip(graph.compile().run([x]), graph.evaluate([x]), strict=True):
        assert_close(got, wanted)


def test_graphs_and_executables_are_pickled_and_copied():
    def deep(x):
        return functools.reduce(lambda y, _: G.sin(y), range(1200), x)

    graph = graph_of(layers, x := normal(8, 32))
    for twin in (copy.deepcopy(graph).compile(), pickle.loads(pickle.dumps(graph.compile()))):
        assert_close(*twin.run([x]), *graph.evaluate([x]))
    assert len(pickle.loads(pickle.dumps(graph_of(deep, x))).nodes) == 1201


def test_the_calls_of_a_graph_skip_the_pass_whose_memory_is_quadratic(monkeypatch):
    numbered = []
    monkeypatch.setenv("LOOPWRIGHT_CACHE_MB", "0")
    monkeypatch.setattr(
        "llvmlite.binding.ModulePassManager.add_new_gvn_pass", lambda _: numbered.append(1)
    )
    executable = compiled_matches(G.sin, normal(8))
    assert len(numbered) == len(executable.profile().rows) == 1


def test_a_long_concatenation_is_a_tree_of_few_programs(monkeypatch):
    monkeypatch.setattr("loopwright.graph.passes.cleanup._MOST_JOINED", 4)
    executable = compiled_matches(lambda *xs: G.stack(xs), *(normal(3) for _ in range(22)))
    assert len(executable.profile().rows) <= 6


def test_a_kernel_that_cannot_run_on_made_up_indices_is_left_untuned(tmp_path):
    places, table = np.full(5000, 11), normal(3, 64)
    graph = graph_of(lambda i, t: G.exp(G.take(t, i - 10, 0)), places, table)
    for inputs in (None, [places, table]):
        assert (
            graph.tune(seconds=2, log=tmp_path / "log", progress=False, inputs=inputs).trials == 0
        )


def test_a_budget_too_small_for_a_profile_goes_to_the_kernel_that_should_cost_most(monkeypatch):
    def function(x):
        return [G.relu(x @ normal(8, n)) for n in (1, 2, 64, 3)]

    built, build = [], KernelCompiler.compile
    monkeypatch.setattr(KernelCompiler, "compile", lambda *args: built.append(args) or build(*args))
    monkeypatch.setattr("loopwright.autotune.search.budget._GRACE", 600)  # for a busy machine
    graph = graph_of(function, normal(4, 8))
    tuning = graph.tune(seconds=1e-3, progress=False)
    assert (len(built), tuning.kernels, tuning.seconds) == (1, 1, None)
    (tuned,) = (row.kernel for row in graph.compile().profile(runs=1).rows if row.is_tuned)
    assert tuned.endswith("[4, 64]")
