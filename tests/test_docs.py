"""The code in the manual runs, each page from the top."""

import re

import pytest

from tests.support import ROOT, python

PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    assert python("\n".join([*blocks, "print('the end')"]), cwd=tmp_path).endswith("the end\n")
