"""Runs the code blocks of a page, from the top, in one namespace and one folder.

| block | what is done with it |
|---|---|
| `python`, `sh` | it runs |
| titled `output` | it is replaced by what the block before it printed |
| any other with a title | it is written to the file of that name, for later blocks to use |
| `c` | its declarations must be in a header that the page has exported |
| `text` | nothing: it is a picture |
| after `<!-- not run: the reason -->` | nothing here; tests/docs checks what it can of those |
"""

import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]

_BLOCK = re.compile(
    r"(?:<!-- not run: (?P<excuse>[^\n]+) -->\n+)?"
    r'^```(?P<language>\w*)(?: title="(?P<title>[^"]+)")?\n(?P<code>.*?)^```$',
    re.MULTILINE | re.DOTALL,
)
_BUDGET = re.compile(r"(?<=\bseconds=)\d+|(?<=--seconds )\d+|(?<=--tune )\d+")


class Block(NamedTuple):
    language: str
    title: str | None
    code: str
    excuse: str | None  # why it cannot run
    start: int  # of the code, in the page


def blocks(text: str) -> list[Block]:
    return [
        Block(x["language"], x["title"], x["code"], x["excuse"], x.start("code"))
        for x in _BLOCK.finditer(text)
    ]


def refreshed(page: Path) -> str:
    """Runs a page in the current folder, and returns its text with fresh output blocks."""
    text, parts, done, printed = page.read_text(), [], 0, ""
    namespace: dict[str, Any] = {"__name__": "__main__"}
    for block in blocks(text):
        if block.title == "output":
            parts += text[done : block.start], printed
            done = block.start + len(block.code)
        elif block.title:
            Path(block.title).write_text(block.code)
        elif not block.excuse:
            printed = _run(block, page, text.count("\n", 0, block.start), namespace)
    return "".join([*parts, text[done:]])


def _run(block: Block, page: Path, line: int, namespace: dict[str, Any]) -> str:
    code = _BUDGET.sub("1", block.code)  # a second of tuning shows as much as a minute does
    match block.language:
        case "python":
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile("\n" * line + code, page, "exec"), namespace)
            return printed.getvalue()
        case "sh":
            path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
            environment = {**os.environ, "PATH": path, "PYTHONPATH": str(ROOT)}
            shell = ["bash", "-e", "-o", "pipefail", "-c", code]
            return subprocess.check_output(shell, env=environment, text=True)
        case "c":
            headers = "".join(path.read_text() for path in Path().glob("*.h"))
            for declaration in re.sub(r"/\*.*?\*/", "", code).strip().splitlines():
                if declaration.strip() not in headers:
                    raise ValueError(f"{page}:{line}: no exported header has {declaration}")
        case other if other != "text":
            raise ValueError(f"{page}:{line}: a block needs a language that runs, or a title")
    return ""
