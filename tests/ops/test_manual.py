import re

from loopwright import ops
from tests.support import ROOT

PAGE = (ROOT / "docs" / "ops.md").read_text()


def test_each_operator_is_listed():
    assert set(ops.__all__) <= set(re.findall(r"`(\w+)", PAGE))
