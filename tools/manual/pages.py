"""MkDocs hooks that put the pages at the repository's root, and the tutorials, into the site.

Links are written to work in the repository, and are redirected here to the pages that they become.
"""

import os
import re
from collections import defaultdict
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
DOCS, TUTORIALS = ROOT / "docs", ROOT / "tutorials"

_AT_THE_ROOT = {
    "index.md": ROOT / "README.md",
    "changelog.md": ROOT / "CHANGELOG.md",
    "contributing.md": ROOT / "CONTRIBUTING.md",
}
_LANGUAGES = {".py": "python", ".c": "c", ".txt": "cmake"}
_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
# Printed loops are marked as text, or the formatter would rewrite them. They highlight as Python.
_LOOPS = re.compile(r'```text(?= title="output"\n(# before|def ))')


def on_files(files: Files, config: MkDocsConfig) -> Files:
    texts: dict[str, str] = defaultdict(str)
    for page, path in _AT_THE_ROOT.items():
        texts[page] = path.read_text()
    for suffix, language in _LANGUAGES.items():
        for path in sorted(TUTORIALS.rglob(f"*{suffix}")):
            opening = f'```{language} title="{path.relative_to(ROOT)}"'
            texts[_page_of(path)] += f"{opening}\n{path.read_text()}```\n\n"
    for page, text in texts.items():
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    place = DOCS / page.file.src_uri
    source = _AT_THE_ROOT.get(page.file.src_uri, place)

    def redirected(link: re.Match[str]) -> str:
        path = (source.parent / link[0]).resolve()
        return os.path.relpath(DOCS / _page_of(path), place.parent) if path.exists() else link[0]

    return _LOOPS.sub("```python", _LINK.sub(redirected, markdown))


def _page_of(path: Path) -> str:
    """Returns a file's page in the site. Tutorials with the same folder or stem share one."""
    if path.is_relative_to(TUTORIALS):
        return f"tutorials/{Path(path.relative_to(TUTORIALS).parts[0]).stem}.md"
    pages = {source: page for page, source in _AT_THE_ROOT.items()}
    return pages.get(path) or os.path.relpath(path, DOCS)
