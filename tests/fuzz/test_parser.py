"""Damaged IR text is refused with a clear error, or else is valid IR that parses back."""

import functools
import random
import re

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import loopwright as lw
from loopwright.errors import InternalError
from tests.fuzz.programs import RandomProgram
from tests.fuzz.schedules import random_schedule

ODDITIES = [
    *"()[],:=*-.\"'\n\t\0é",
    "    ",
    "1e999",
    "9" * 30,
    "None",
    "lambda: 0",
    "index",
    "ramp",
    "x if",
]


@functools.cache
def texts(seed):
    rng = random.Random(seed)
    with np.errstate(all="ignore"):
        program = RandomProgram(rng)
    s = random_schedule(rng, program.args[len(program.inputs) :])
    return [str(step.result) for step in lw.explain(s, program.args).steps]


def test_the_text_after_every_pass_parses_back():
    for text in (text for seed in range(20) for text in texts(seed)):
        assert str(lw.ir.parse(text)) == text


@given(st.integers(0, 19), st.integers(0, 2**32))
def test_damaged_text(program, seed):
    rng = random.Random(seed)
    tokens = re.findall(r"[\w.]+|\n *|.", rng.choice(texts(program)))
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(tokens))
        is_word = tokens[at][0].isalnum()
        alike = [token for token in tokens if token[0].isalnum() == is_word]
        tokens[at : at + 1] = rng.choice(([], [rng.choice(ODDITIES)], *[[rng.choice(alike)]] * 4))
    try:
        text = str(lw.ir.parse("".join(tokens)))
    except lw.LoopwrightError as error:
        assert not isinstance(error, InternalError)
        assert str(error).startswith("cannot read the IR")
    else:
        assert str(lw.ir.parse(text)) == text
