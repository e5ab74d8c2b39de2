"""Runs pages of the manual, and rewrites their output blocks."""

import argparse
import contextlib
import difflib
import sys
import tempfile
from pathlib import Path

from tools.manual.blocks import PAGES, refreshed

parser = argparse.ArgumentParser(prog="python -m tools.manual", description=__doc__)
parser.add_argument("pages", nargs="*", type=Path, help="by default, all that have outputs")
parser.add_argument("--check", action="store_true", help="fail on a stale page, and write nothing")
options = parser.parse_args()

for page in options.pages or [x for x in PAGES if 'title="output"' in x.read_text()]:
    page = page.resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        old, new = page.read_text(), refreshed(page)
    if old != new and options.check:
        changes = "".join(difflib.unified_diff(old.splitlines(True), new.splitlines(True)))
        sys.exit(f"{changes}\n{page.name} is stale: run `python -m tools.manual`.")
    if old != new:
        page.write_text(new)
    print(f"{page.name} is up to date")
