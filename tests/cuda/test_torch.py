"""`torch.compile` on CUDA tensors, against eager PyTorch.

Without `--gpu`, tensors on the CPU play that part: the bridge takes them for a GPU's, and their
memory is copied to the stand-in and back around each launch.
"""

import copy
import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from loopwright import LoopwrightError
from loopwright.bridges.torch import backend, gpus, report
from loopwright.bridges.torch.metadata import Metadata
from loopwright.bridges.torch.partitioning import Partitioning
from loopwright.bridges.torch.subgraphs import Subgraph
from loopwright.bridges.torch.symbols import SymbolTable
from tests.bridges.torch_support import LOOSE, afresh, assert_compiled_whole  # noqa: F401
from tests.cuda.arrays import Foreign

HALF = {"rtol": 3e-2, "atol": 3e-2}


@pytest.fixture
def device(driver, monkeypatch):
    if driver:
        monkeypatch.setattr(gpus, "is_gpu", lambda _: True)
        monkeypatch.setattr(gpus, "_launch", _launch_on_copies)
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return "cuda"


def _launch_on_copies(segment, tensors, sizes, _):
    memory = [
        np.frombuffer((ctypes.c_char * x.nbytes).from_address(x.data_ptr()), "u1") for x in tensors
    ]
    copies = [Foreign(x) if x.size else None for x in memory]
    segment([*(x.address if x else 0 for x in copies), *sizes], 0, 0)
    for own in filter(None, copies):
        own.values[...] = own.read()


def compiled(function, dynamic=None, **options):
    return torch.compile(
        function, backend=backend, fullgraph=True, dynamic=dynamic, options=options
    )


def network(device, dtype=torch.float32):
    layers = nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 8), nn.Softmax(-1)
    return nn.Sequential(*layers).to(device, dtype)


def assert_trains_alike(model, batches, tolerance=LOOSE, dynamic=None):
    """Compares the results, the gradients and the buffers of a step on each batch."""
    twin = copy.deepcopy(model)
    function = compiled(model, dynamic)
    for x in batches:
        seen = []
        for run, own in ((function, model), (twin, twin)):
            torch.manual_seed(1)
            own.zero_grad()
            y = run(x)
            (y * torch.linspace(-1, 1, y.numel(), device=y.device).view(y.shape)).sum().backward()
            seen.append([y, *(p.grad for p in own.parameters()), *own.buffers()])
        torch.testing.assert_close(*seen, **tolerance)


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        pytest.param(torch.float16, marks=pytest.mark.real_gpu),
        pytest.param(torch.bfloat16, marks=pytest.mark.real_gpu),
    ],
)
def test_a_network_infers(device, dtype):
    model = network(device, dtype)
    function, inputs = compiled(model), torch.randn(4, 5, 8, device=device, dtype=dtype)
    with torch.no_grad():
        got, wanted = ([run(x) for x in inputs] for run in (function, model))
    torch.testing.assert_close(got, wanted, **(LOOSE if dtype is torch.float32 else HALF))
    assert_compiled_whole(1)


def test_training_compiles_once_for_all_sizes(device):
    model = nn.Sequential(nn.Linear(8, 4), nn.Tanh()).to(device)
    assert_trains_alike(model, [torch.randn(n, 8, device=device) for n in (3, 5, 70)], dynamic=True)
    assert_compiled_whole(2)


def test_views_scalars_and_empty_tensors_are_taken_as_eager_takes_them(device):
    def function(x, scale, nothing):
        return (x * scale).t() + x.shape[0], nothing + 1

    ours, whole = compiled(function, True), torch.randn(9, 7, device=device)
    for x, scale in ((whole[1:, 1:], 0.5), (whole[2:, 1:], 3.0)):
        given = x, scale, torch.empty(0, 3, device=device)
        torch.testing.assert_close(ours(*given), function(*given), check_stride=True)
    assert not report().fallbacks


def test_an_index_out_of_range_is_an_error(device):
    table = nn.Embedding(5, 4).to(device).requires_grad_(False)
    function, good = compiled(table), torch.tensor([4, 0], device=device)
    with pytest.raises(LoopwrightError, match="out of range"):
        function(good + 1)
    torch.testing.assert_close(function(good), table(good))


def test_a_run_never_waits_to_look_for_rare_values(device):
    def function(a, b, table):
        return a // b, functional.embedding_bag(a, table, b - b[0])

    a, b = torch.tensor([[4, 0, 3], [2, 3, 4]], device=device)
    table = torch.randn(5, 4, device=device)
    torch.testing.assert_close(compiled(function)(a, b, table), function(a, b, table))
    (reasons,) = report().fallbacks.values()
    assert reasons == {"on a GPU, checking its offsets would wait": 1}


def test_each_device_gets_its_own_stages_and_a_gpu_reads_scalars_from_the_cpu(monkeypatch):
    def function(x, y, z):
        return torch.ops.aten._to_copy(x.exp() * y.sin()[0], device=z.device) + z

    monkeypatch.setattr(gpus, "obstacle", lambda _: None)
    with FakeTensorMode():
        given = [torch.empty(3, device=x) for x in ("cuda:0", "cpu", "cpu")]
    graph = make_fx(function, tracing_mode="fake")(*given).graph
    parts = Partitioning(graph, Metadata(SymbolTable(graph, given, {})))
    assert [(str(parts.device(n)), [x.name for x in own]) for n, own in parts.stages.items()] == [
        ("cpu", ["sin"]),
        ("cuda:0", ["exp", "mul"]),
        ("None", ["_to_copy"]),
        ("cpu", ["add"]),
    ]
    assert list(parts.reasons.values()) == ["its tensors are on different devices"]
    assert [x.name for x in Subgraph(parts, list(parts.stages)[1], {}).inputs] == ["x_1", "select"]


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("loopwright.codegen.cuda.nvrtc.version", lambda: None, "loopwright[nvrtc]"),
        ("STAND_IN_VERSION", "12080", "driver is for a CUDA before 13"),
        ("STAND_IN_ARCH", "70", "cannot compile for sm_70"),
    ],
)
def test_a_gpu_that_cannot_be_compiled_for_stays_in_pytorch(
    name, value, reason, count, monkeypatch
):
    obstacle = gpus.obstacle.__wrapped__
    assert obstacle(torch.device("cuda:0")) is None
    (monkeypatch.setattr if callable(value) else monkeypatch.setenv)(name, value)
    assert reason in obstacle(torch.device("cuda:0"))


def test_the_target_is_that_of_the_gpu_unless_the_option_names_another(count, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(9, 0), (8, 6)].__getitem__)
    first, second = torch.device("cuda:0"), torch.device("cuda:1")
    cases = (first, None), (first, "llvm"), (second, "cuda"), (second, "cuda -arch=sm_80")
    assert [gpus.target_for(*x).gpu.arch for x in cases] == [90, 90, 86, 80]


@pytest.mark.real_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_training_under_autocast(device, dtype):
    with torch.autocast(device, dtype, cache_enabled=False):
        assert_trains_alike(network(device), torch.randn(3, 16, 8, device=device), HALF)
    assert_compiled_whole(2)


@pytest.mark.real_gpu
@pytest.mark.parametrize("is_training", [True, False])
def test_a_convolutional_network_trains(device, is_training):
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Conv2d(8, 4, 3)).to(device).train(is_training)
    tolerance = {"rtol": 1e-3, "atol": 1e-3}
    assert_trains_alike(model, torch.randn(3, 2, 3, 12, 12, device=device), tolerance)
    assert_compiled_whole(2)


@pytest.mark.real_gpu
def test_a_transformer_trains_around_pytorchs_attention_and_dropout(device):
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.25, batch_first=True)
    model = nn.Sequential(nn.Embedding(10, 32), layer).to(device)
    assert_trains_alike(model, torch.randint(10, (3, 2, 8), device=device))
    assert all("attention" in x or "dropout" in x for x in report().fallbacks), report()


@pytest.mark.real_gpu
def test_a_transformer_infers_at_any_size_from_one_compilation(device):
    # With no biases it avoids the fused operator, which some releases cannot trace on a GPU.
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, bias=False).to(device).eval()
    function = compiled(model, True, freeze=True)
    with torch.no_grad():
        for x in (torch.randn(*n, 32, device=device) for n in ((3, 9), (5, 70), (2, 17))):
            torch.testing.assert_close(function(x), model(x), **LOOSE)
    assert report().subgraphs == 2  # before and after PyTorch's attention


@pytest.mark.real_gpu
def test_a_graph_may_mix_the_cpu_and_the_gpu(device):
    def function(x, y):
        z = x * y.sum() + (y + 1).to(device) * y[1] + torch.tensor([1.0, 2, 3], device=device)
        return z.tanh(), z.cpu() * 2

    for _ in range(3):
        given = torch.randn(3, device=device), torch.randn(3)
        torch.testing.assert_close(compiled(function)(*given), function(*given))
    assert list(report().fallbacks) == ["aten._to_copy"]


@pytest.mark.real_gpu
def test_threads_run_on_their_current_streams(device):
    model = network(device).requires_grad_(False)
    function, inputs = compiled(model), torch.randn(4, 20, 5, 8, device=device)
    function(inputs[0, 0].clone())
    torch.cuda.synchronize()

    def work(batches):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # so that a kernel on another stream would run too early
            results = torch.stack([function(x * 2) for x in batches])
        stream.synchronize()
        return results

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(torch.stack(list(pool.map(work, inputs))), model(inputs * 2))


@pytest.mark.real_gpu
def test_pytorch_owns_all_the_memory(device):
    function, x = (
        compiled(network(device).requires_grad_(False)),
        torch.randn(999, 8, device=device),
    )
    function(x)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    y = function(x)
    assert y.nbytes <= torch.cuda.memory_allocated() - before < 2 * y.nbytes
    assert torch.cuda.max_memory_allocated() - before > 2 * y.nbytes  # with the arena
    del y
    assert torch.cuda.memory_allocated() == before


@pytest.mark.real_gpu
def test_a_training_step_can_be_captured_in_a_cuda_graph(device):
    model = nn.Sequential(nn.Embedding(10, 8), network(device)).to(device)
    function, x = compiled(model), torch.zeros(6, dtype=torch.int64, device=device)

    def step(run):
        return torch.autograd.grad(run(x).square().sum(), list(model.parameters()))

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            step(function)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        gradients = step(function)
    for _ in range(2):
        x.random_(10)
        graph.replay()
        torch.testing.assert_close(gradients, step(model), **LOOSE)
