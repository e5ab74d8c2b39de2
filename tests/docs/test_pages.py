"""The code in the manual runs, each page from the top, and prints what the page says."""

import re
import subprocess
import sys

import pytest

from loopwright import te
from tests.support import ROOT, command
from tools.manual.blocks import PAGES, blocks, refreshed

WITH_CODE = [x for x in PAGES if {block.language for block in blocks(x.read_text())} - {"text"}]

# tests/docs/test_names.py checks the commands and flags of these, and
# tests/autotune/measure/test_cluster.py tunes over TLS on one machine.
NOT_RUN = {
    "CONTRIBUTING.md": ["it takes an hour"],
    "README.md": ["it installs packages, and runs these tests"],
    "tuning.md": ["it takes a minute", "it starts servers on several machines"],
}


def check(page):
    words = [sys.executable, "-m", "tools.manual", "--check", page]
    return subprocess.run(words, cwd=ROOT, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_examples_run_and_their_outputs_are_current(page):
    done = check(page)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("is up to date\n")
    assert not re.findall(r"(?:User|Eager)Warning: (?!no GPU here).*", done.stderr)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_escapes(page):
    found = blocks(text := page.read_text())
    assert text.count("```") == 2 * len(found)
    assert all(block.language for block in found)
    assert [x.excuse for x in found if x.excuse] == NOT_RUN.get(page.name, [])
    for n, block in enumerate(found):
        if block.excuse:
            command("bash", "-n", "-c", block.code)
        elif block.title not in (None, "output"):
            user = "cmake" if block.language == "cmake" else block.title
            assert any(user in later.code for later in found[n + 1 :]), f"{block.title} is not used"


def test_a_stale_output_fails_the_check_and_is_rewritten(tmp_path, monkeypatch):
    text = '```python\nprint(6 * 7)\n```\n\n```text title="output"\n{}\n```\n'
    (page := tmp_path / "page.md").write_text(text.format(41))
    assert "-41\n+42\n" in check(page).stderr
    monkeypatch.chdir(tmp_path)
    assert refreshed(page) == text.format(42)


@pytest.mark.parametrize(
    ("block", "error"),
    [
        ("python\n1 / 0", ZeroDivisionError),
        ("sh\nfalse | cat\ntrue", subprocess.CalledProcessError),
        ("c\nint32_t absent(void);", ValueError),
        ("rust\nfn main() {}", ValueError),
    ],
)
def test_a_wrong_block_fails(tmp_path, monkeypatch, block, error):
    (page := tmp_path / "page.md").write_text(f"```{block}\n```\n")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error):
        refreshed(page)


def test_each_primitive_is_shown_with_its_loops_before_and_after():
    methods = {**vars(te.Stage), **vars(te.Schedule)}
    recorded = {name for name, method in methods.items() if hasattr(method, "is_primitive")}
    parts = re.split(r"^### (\w+)$", (ROOT / "docs" / "primitives.md").read_text(), flags=re.M)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    assert set(sections) == recorded | {"set_store_predicate"}  # which changes no loop
    for name, section in sections.items():
        example, output = blocks(section)
        before, after = output.code.removeprefix("# before\n").split("\n# after\n")
        assert f".{name}(" in example.code.partition("with changing")[2]
        assert (before != after) == (name in recorded), name
        assert f"(#{name})" in parts[0]
