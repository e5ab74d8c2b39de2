import re

from loopwright import ops
from tests.support import ROOT

PAGE = (ROOT / "docs" / "ops.md").read_text()


def test_the_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(example, {})


def test_each_operator_is_listed():
    assert set(ops.__all__) <= set(re.findall(r"`(\w+)", PAGE))
