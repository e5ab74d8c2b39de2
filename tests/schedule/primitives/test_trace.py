import json

import pytest

import loopwright as lw
from loopwright import te
from tests.support import matmul, sum_of
from tutorials.matmul import schedule_by_hand


def test_a_trace_replays_onto_another_copy_of_the_program():
    first, second = matmul(50, 60, 70), matmul(50, 60, 70)
    s = schedule_by_hand(*first)
    again = te.create_schedule(second[2].op).replay(json.loads(json.dumps(s.trace.steps)))
    assert str(lw.lower(again, second)) == str(lw.lower(s, first))


def test_a_script_makes_the_same_schedule():
    args = matmul(50, 60, 70)
    s = schedule_by_hand(*args)
    names = {"te": te}
    exec(s.script(args), names)
    assert str(lw.lower(names["schedule"](*args), args)) == str(lw.lower(s, args))


@pytest.mark.parametrize(
    "step",
    [["split", {"stage": 9}, [], {}], ["__init__", "schedule", [], {}], ["split"], 7],
    ids=str,
)
def test_a_step_that_does_not_fit_is_refused(step):
    with pytest.raises(lw.ScheduleError, match="does not fit this program"):
        te.create_schedule(sum_of(3)[1].op).replay([step])
