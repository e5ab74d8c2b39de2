"""A quick sample of `python -m tests.bridges.torch_differential`, and checks of its judge."""

import itertools
from collections import Counter

import pytest

from loopwright import graph as G
from loopwright.bridges.torch.converters.registry import CONVERTERS
from tests.bridges.torch_differential.calls import keys
from tests.bridges.torch_differential.interpreting import in_numpy
from tests.bridges.torch_differential.trials import trial

pytestmark = pytest.mark.filterwarnings("ignore")  # of PyTorch's, about its own samples


def test_random_calls_give_what_eager_gives():
    counts = Counter()
    for key in itertools.islice(keys(seed=0), 24):
        outcome = trial(key)
        assert not outcome.wrong, f"{key} is {outcome.call}"
        counts.update(outcome.counts)
    assert counts["cases"] >= 90


@pytest.mark.parametrize(
    "key", ["any_pooling:810265198", "any_convolution:221303378", "any_view:972574646"]
)
@in_numpy()
def test_one_symbolic_graph_gives_what_eager_gives_at_two_sizes(key):
    outcome = trial(key, is_symbolic=True)
    assert outcome.counts["resized"] and not (outcome.wrong or outcome.fallbacks)


@pytest.mark.parametrize(
    "key",
    [
        pytest.param("put:626345561", id="an index without axes"),
        pytest.param("nn.functional.smooth_l1_loss:999353540", id="the slope at NaN"),
        pytest.param("linspace.tensor_overload:161263351", id="evenly spaced integers"),
        pytest.param("_batch_norm_with_update:174836108", id="a half that is traced as a float"),
        pytest.param("any_with_number:695685501", id="a half modulo a number"),
        pytest.param("any_with_number:653221187", id="a huge odd exponent"),
    ],
)
def test_corners(key):
    outcome = trial(key)
    assert outcome.counts and not (outcome.wrong or outcome.excused)


@pytest.mark.parametrize(
    "spoil",
    [lambda y: y * (1 + 1e-3), lambda y: G.where(G.isnan(y), 0, y), lambda y: G.minimum(y, 1e30)],
    ids=["a small error", "a lost NaN", "a lost infinity"],
)
def test_a_faulty_converter_is_found(spoil, monkeypatch):
    right = CONVERTERS["aten.exp.default"]
    monkeypatch.setitem(CONVERTERS, "aten.exp.default", lambda *x: spoil(right(*x)))
    assert any(trial(key).wrong for key in itertools.islice(keys(0, "^exp$"), 5))
