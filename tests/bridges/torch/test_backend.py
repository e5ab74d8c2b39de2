"""`torch.compile` down to native code, against eager PyTorch."""

import copy
import gc
import math
import weakref

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from loopwright.bridges.torch import report  # noqa: E402
from loopwright.bridges.torch.options import Options  # noqa: E402
from loopwright.errors import LoopwrightError  # noqa: E402
from loopwright.graph import Graph  # noqa: E402
from tests.bridges.torch_support import LOOSE, afresh, assert_compiled_whole, compiled  # noqa: E402, F401


def convolutional():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 8, 3, stride=2, padding=1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 5),
    )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(5, 8), nn.LayerNorm(8)
        self.mix, self.out = nn.Linear(8, 24), nn.Linear(8, 5)

    def forward(self, tokens):
        x = self.embedding(tokens)
        q, k, v = self.mix(self.norm(x)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(F.gelu(x + attended.transpose(1, 2).flatten(2)))[:, -1]


MODELS = {
    "convolutional": lambda: (convolutional(), torch.randn(2, 3, 8, 8)),
    "attention": lambda: (Block(), torch.randint(5, (2, 6))),
    "encoder": lambda: (
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        torch.rand(2, 6, 8),
    ),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_model_runs_as_one_subgraph(name):
    model, x = MODELS[name]()
    assert_close(compiled(model.eval())(x), model(x), **LOOSE)
    assert_compiled_whole(1)


@pytest.mark.parametrize("name", ["convolutional", "attention"])
def test_training_follows_eager_step_by_step(name):
    eager, x = MODELS[name]()
    ours, labels = copy.deepcopy(eager), torch.tensor([1, 4])

    def loss(model):
        return F.cross_entropy(model(x), labels)

    compiled_loss = compiled(loss)
    for _ in range(3):
        for model, function in ((ours, compiled_loss), (eager, loss)):
            model.zero_grad()
            function(model).backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.1 * weight.grad
        assert_close(*([w.grad for w in m.parameters()] for m in (ours, eager)), **LOOSE)
        assert_close(ours.state_dict(), eager.state_dict(), **LOOSE)
    assert_compiled_whole(2)


def test_dropout_draws_what_eager_draws_without_cutting_the_graph():
    def noisy(x):
        return F.dropout(F.dropout(x + 1, 0.3) * x, 0.5)

    x, seen = torch.randn(4, 16, requires_grad=True), []
    for function in (compiled(noisy), noisy):
        torch.manual_seed(1)
        seen.append([(y := function(x), torch.autograd.grad(y.sum(), x)) for _ in range(2)])
    assert_close(*seen)
    assert (report().subgraphs, report().fallbacks) == (
        2,
        {"aten.bernoulli.p": {"it is random": 2}},
    )


DROPOUTS = {
    "plain": lambda x: F.dropout(x, 0.3),
    "in place": lambda x: F.dropout(x * 2, 0.3, inplace=True),
    "alpha": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "of channels": lambda x: F.dropout2d(x, 0.3),
    "after one of everything": lambda x: F.dropout(x, 1.0) + F.dropout(x, 0.5),
    "a mask drawn in place": lambda x: x * x.clone().bernoulli_(0.5),
    "a mask drawn anew": lambda x: x * torch.bernoulli(x, 0.5) * x.bernoulli(0.5),
}


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x.mT,
        lambda x: x.permute(3, 0, 2, 1)[:, ::2],
        lambda x: x[:1].mT.expand(3, 4, 6, 5),
    ],
    ids=["transposed", "permuted and sliced", "expanded"],
)
def test_dropout_of_a_strided_tensor_draws_what_eager_draws(arrange):
    def noisy(x):
        return {name: function(x) for name, function in DROPOUTS.items()}

    x, seen = arrange(torch.randn(3, 4, 5, 6)), []
    for function in (compiled(noisy), noisy):
        torch.manual_seed(1)
        seen.append(function(x))
    assert_close(*seen)


@pytest.mark.parametrize(
    "divide",
    [
        lambda a, b: a // b,
        lambda a, b: torch.div(a, b, rounding_mode="trunc"),
        lambda a, b: (a % (b * 2)).sum(),
        torch.fmod,
    ],
)
def test_an_integer_division_by_zero_is_an_error_as_in_eager(divide):
    ours, a = compiled(divide), torch.tensor([4, -7])
    assert_close(ours(a, b := torch.tensor([3, -2])), divide(a, b))
    for function in (divide, ours):
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            function(a, torch.tensor([1, 0]))
    assert list(report().fallbacks.values()) == [{"an integer was divided by zero": 1}]


def test_a_division_by_a_literal_zero_fails_only_for_integers():
    ours = compiled(lambda a: a // 0)
    assert ours(torch.ones(1)).item() == math.inf
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        ours(torch.tensor([4]))


def test_logarithms_of_exact_powers_are_whole():
    twos, tens = 2.0 ** torch.arange(-120, 120), torch.tensor([10.0**n for n in range(11)])
    got = compiled(lambda x, y: (x.log2(), y.log10(), y.double().log10()))(twos, tens)
    assert [x.tolist() for x in got] == [[*range(-120, 120)], [*range(11)], [*range(11)]]


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_key_that_a_causal_mask_hides_may_hold_anything(poison, monkeypatch):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    made, compile_graph = [], Graph.compile
    monkeypatch.setattr(
        Graph, "compile", lambda *x, **named: made.append(compile_graph(*x, **named)) or made[-1]
    )
    q, k, v = torch.randn(3, 1, 2, 20, 8).unbind()
    k[:, :, 15, 3] = poison
    assert_close(compiled(attend)(q, k, v)[:, :, :15], attend(q, k, v)[:, :, :15])
    assert len(made[0].kernels) == 1


def test_long_causal_attention_is_clean_wherever_eager_is():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    q, k, v = (torch.randn(1, 1, n, 4) for n in (600, 1100, 1100))
    k[:, :, 1050], v[:, :, 1050], v[:, :, 590, 0] = math.nan, math.inf, math.nan
    sources, seen = [x.requires_grad_() for x in (q, k, v)], []
    for function in (compiled(attend), attend):
        y = function(*sources)
        seen.append((y, torch.autograd.grad(y, sources, torch.ones_like(y))))
    assert seen[0][0][:, :, :512].isfinite().all()
    assert_close(*seen, equal_nan=True, **LOOSE)


@pytest.mark.parametrize("poisoned", ["input", "weight"])
@pytest.mark.parametrize(
    ("taps", "options"),
    [
        (3, {"stride": 2}),
        (3, {"stride": 1, "padding": 1}),
        (2, {"stride": 3, "dilation": 2, "output_padding": 1, "groups": 2}),
    ],
)
def test_an_infinity_in_a_transposed_convolution_reaches_only_its_own_outputs(
    poisoned, taps, options
):
    def spread(x, weight):
        return F.conv_transpose2d(x, weight, **options)

    given = {"input": torch.rand(1, 2, 5, 4) + 1, "weight": torch.rand(2, 3, taps, taps) + 1}
    given[poisoned][0, 1, 0, 1] = math.inf
    x, weight = given.values()
    got = compiled(spread)(x, weight)
    assert got.isinf().any()
    assert_close(got, spread(x.double(), weight.double()).float())
    assert_compiled_whole(1)


def test_an_infinity_is_resampled_as_in_eager():
    def resample(x, grid):
        sizes = [F.interpolate(x, scale_factor=n, mode="bilinear") for n in (2, (1.1, 1.5))]
        return sizes, F.grid_sample(x, grid, align_corners=False)

    x, grid = torch.randn(2, 2, 4, 5), torch.randn(2, 3, 3, 2) * 2
    x[:, :, 0, 0] = x[:, :, 2, 2] = math.inf
    assert_close(compiled(resample)(x, grid), resample(x, grid), equal_nan=True)
    assert list(report().fallbacks) == ["aten.grid_sampler_2d"]


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.group_norm(x, 1),
        lambda x: F.group_norm(x, 3),
        lambda x: F.layer_norm(x, x.shape[1:]),
        F.instance_norm,
    ],
    ids=["one group", "three groups", "layer", "instance"],
)
def test_the_norm_of_a_flat_image_is_zero(norm):
    assert not compiled(norm)(torch.full((1, 3, 128, 128), 254.3)).any()
    assert_compiled_whole(1)


def test_the_mean_that_a_norm_saves_keeps_an_infinity():
    def mean(x):
        return torch.native_batch_norm(x, None, None, None, None, True, 0.5, 1e-5)[1]

    x = torch.tensor([[[math.inf, 1, 2], [1, 2, 3]]])
    assert compiled(mean)(x).tolist() == [math.inf, 2]


def test_a_long_running_sum_is_that_of_eager():
    x = torch.full((480_000,), 0.0576)
    assert torch.equal(compiled(lambda x: x.cumsum(0))(x), x.cumsum(0))
    assert_compiled_whole(1)


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_scale_after_a_product_does_not_cancel(freeze):
    class Standardized(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.randint(1, 9, (16, 8)).float())
            self.mean = nn.Parameter(self.w.sum(0) * 4096)
            self.scale = nn.Parameter(torch.rand(8) * 1000 + 0.1)

        def forward(self, x):
            return (x @ self.w - self.mean) * self.scale

    # Whole numbers this small make the product and the difference exact in any order.
    model, x = Standardized(), torch.randint(4095, 4098, (5, 16)).float()
    assert torch.equal(compiled(model, freeze=freeze)(x), model(x))
    assert_compiled_whole(1)


@pytest.mark.parametrize("size", [4, 1 << 16])
def test_a_result_can_be_resized_and_be_an_out(size):
    ours = compiled(lambda x: x + 1)
    for _ in range(3):
        y = ours(torch.ones(size))
        assert_close(y.resize_(size + 9)[:size], torch.full((size,), 2.0))
        torch.add(torch.ones(size + 50), 2, out=y.resize_(0))
        assert_close(y, torch.full((size + 50,), 3.0))


@pytest.mark.parametrize(
    "keep", [lambda y: y, lambda y: y[5:], torch.Tensor.numpy, torch.Tensor.untyped_storage]
)
def test_the_memory_of_a_large_result_is_used_again_only_once_nothing_refers_to_it(keep):
    ours, x = compiled(lambda x: x + 1), torch.zeros(1 << 16)
    y = ours(x)
    address, kept = y.data_ptr(), keep(y)
    del y
    later = {ours(x + n).data_ptr() for n in range(4)}
    assert len(later) == 1
    assert address not in later
    del kept


def test_the_report_names_code_that_dynamo_never_captured():
    lstm = nn.LSTM(8, 8)
    torch.compile(lambda x: lstm(x)[0], backend="loopwright")(torch.randn(5, 2, 8))
    assert "LSTM" in str(report())
    assert "None stayed" not in str(report(clear=True))

    eager_sine = torch.compiler.disable(torch.sin)
    torch.compile(lambda x: eager_sine(x + 1) * 2, backend="loopwright")(torch.ones(2))
    assert (report().operators, sum(report().uncaptured.values())) == (2, 1)
    assert "None stayed" not in str(report(clear=True))
    assert not report().uncaptured


def test_no_rewrite_that_changes_answers_is_on_by_default():
    assert (Options.of(None, None).exact, Options.of("max-autotune", None).freeze) == (True, False)


def test_what_cannot_compile_stays_in_pytorch_and_is_reported():
    def function(x):
        return torch.sort(x * 2).values + torch.lgamma(x + 1), torch.fft.rfft(x) * 2

    x = torch.rand(3, 8)
    assert_close(compiled(function)(x), function(x))
    assert repr(report(clear=True)).splitlines() == [
        "Loopwright compiled 3 operators in 2 subgraphs. 4 stayed in PyTorch:",
        "  aten._fft_r2c (1): torch.complex64 is not supported",
        "  aten.lgamma (1): it has no converter",
        "  aten.mul.Tensor (1): torch.complex64 is not supported",
        "  aten.sort (1): it has no converter",
    ]
    assert report().operators == 0


def test_shapes_and_branches_that_depend_on_data_stay_in_pytorch():
    def function(x):
        total = (x[x > 0] * 2).sum()
        return torch.cond(total > 3, torch.sin, torch.cos, (x + total,))

    ours = compiled(function)
    for x in (torch.arange(-2.0, 4), torch.arange(-5.0, 1)):
        assert_close(ours(x), function(x))
    assert report().fallbacks["aten.mul.Tensor"] == {"a shape depends on the data": 1}
    assert "cond" in report().fallbacks


def test_tensors_on_another_device_stay_in_pytorch():
    assert compiled(lambda x: x + 1)(torch.empty(3, device="meta")).is_meta
    reason = "a tensor is on meta, not on the CPU or an NVIDIA GPU"
    assert report().fallbacks == {"aten.add.Tensor": {reason: 1}}


def test_inputs_are_mutated_and_outputs_alias_as_in_eager():
    def function(x):
        x[1].mul_(2)
        y = x + 1
        return x[1:], y, y.t(), y.clone()

    x, eager = torch.arange(6.0).view(3, 2), torch.arange(6.0).view(3, 2)
    got, wanted = compiled(function)(x), function(eager)
    for results in (got, wanted):
        results[0].neg_()
        results[1].add_(10)
    assert_close((x, got), (eager, wanted))


def test_a_write_to_one_input_shows_in_another_that_overlaps_it():
    def function(x, row):
        row.mul_(2)
        return x + 1

    x, eager = torch.arange(6.0).view(3, 2), torch.arange(6.0).view(3, 2)
    assert_close((compiled(function)(x, x[1]), x), (function(eager, eager[1]), eager))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[:, 1:, ::2].mT,
        lambda x: x[:1].expand(3, -1, -1, -1),
    ],
    ids=["channels last", "sliced", "expanded"],
)
def test_results_have_the_strides_that_eager_gives(arrange):
    def function(x):
        y = x * 2
        return y, y[1, :, 1:], y.as_strided((2, 3), (1, 4), 5) + 1

    x = arrange(torch.randn(2, 3, 4, 5))
    assert_close(compiled(function)(x), function(x), check_stride=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_floats_train_and_their_results_can_be_changed(dtype):
    x = torch.randn(4, 8).to(dtype).requires_grad_()
    y = compiled(lambda x: x * x)(x)
    y.mul_(2).sum().backward()
    assert_close((y, x.grad), (2 * x * x, 4 * x))
    assert_compiled_whole(2)


def test_each_call_gives_new_tensors_and_leaves_its_inputs_resizable():
    function, x = compiled(lambda x: (x + 1, x[:0] * 2)), torch.zeros(3)
    first, second = function(x), function(x.resize_(1000).fill_(5).resize_(3))
    assert_close((first, second), [(torch.full((3,), n), torch.empty(0)) for n in (1.0, 6.0)])


def test_an_index_out_of_range_is_an_error():
    lookup = compiled(nn.Embedding(4, 2).requires_grad_(False))
    for index in (4, -1):
        with pytest.raises(LoopwrightError, match=r"range|bounds"):
            lookup(torch.tensor([0, index]))


def test_an_operator_that_breaks_its_traced_shape_is_an_error():
    @torch.library.custom_op("loopwright_tests::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x[:2].clone()

    halve.register_fake(torch.empty_like)
    with pytest.raises(LoopwrightError, match=r"traced .* \(4,\) .* passed .* \(2,\)"):
        compiled(lambda x: halve(x) + 1)(torch.ones(4))


def normed():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()


CHANGES = {
    "in place": lambda model: model[0].weight.mul_(2),
    "replaced": lambda model: setattr(model[0], "weight", nn.Parameter(torch.randn(4, 4))),
    "given new data": lambda model: setattr(model[0].weight, "data", torch.randn(4, 4)),
    "running statistics": lambda model: (model.train()(torch.randn(8, 4)), model.eval()),
}


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_change_of_weights_is_seen_and_recompiles_only_frozen_ones(freeze):
    model, x = normed(), torch.randn(3, 4)
    ours = compiled(model, freeze=freeze)
    ours(x)
    for count, (name, change) in enumerate(CHANGES.items(), 2):
        change(model)
        for _ in range(2):
            assert_close(ours(x), model(x), msg=name, **LOOSE)
        assert_compiled_whole(count if freeze else 1)


def test_frozen_weights_follow_a_fused_optimizer():
    model, x = torch.nn.Linear(8, 8), torch.randn(2, 8)
    run = compiled(model, freeze=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.1, fused=True)
    for _ in range(2):
        with torch.no_grad():
            assert_close(run(x), model(x), **LOOSE)
        model(x).sum().backward()
        optimizer.step()


@torch.no_grad()
def test_frozen_instances_of_one_class_keep_their_own_weights():
    run, models, x = (
        compiled(lambda m, x: m(x), freeze=True),
        [normed(), normed()],
        torch.rand(3, 4),
    )
    for model in models * 2:
        assert_close(run(model, x), model(x), **LOOSE)
    assert_compiled_whole(2)
    weight = weakref.ref(model[0].weight)
    del models, model
    gc.collect()
    assert weight() is None


@torch.inference_mode()
def test_weights_without_a_version_are_not_frozen():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    ours = compiled(model, freeze=True)
    ours(x)
    model.weight.mul_(2)
    assert_close(ours(x), model(x), **LOOSE)
    assert_compiled_whole(1)


def test_freezing_leaves_alone_what_needs_a_gradient_or_is_mutated():
    model, x = normed().train(), torch.randn(3, 4)
    eager, ours = copy.deepcopy(model), compiled(model, freeze=True)
    for function in (ours, eager):
        function(x)[0].sum().backward()
        with torch.no_grad():
            function(x), function(x + 1)
    assert_close(model[0].weight.grad, eager[0].weight.grad, **LOOSE)
    assert_close(model.state_dict(), eager.state_dict(), **LOOSE)
    assert_compiled_whole(3)


def test_tuning_leaves_records_in_the_log(tmp_path):
    a, log = torch.randn(32, 32), tmp_path / "tuned.jsonl"
    assert_close(compiled(lambda a: a @ a, tune=3, log=log, threads=1)(a), a @ a, **LOOSE)
    assert log.read_text()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"options": {"frozen": True}}, "unknown option 'frozen'. Use any of: target, log"),
        ({"options": {"tune": "long"}}, "tune must be a number of seconds"),
        ({"mode": "fastest"}, "unknown mode 'fastest'"),
    ],
)
def test_a_wrong_option_is_named(given, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="loopwright", **given)(torch.ones(2))
