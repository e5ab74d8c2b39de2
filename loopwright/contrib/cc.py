"""TVM's `tvm.contrib.cc`: links object files with the system's C compiler."""

import os
from collections.abc import Sequence
from pathlib import Path

from loopwright.files import temporary_folder, write_atomically


def create_shared(
    output: str | os.PathLike[str],
    objects: Sequence[str | os.PathLike[str]] | str,
    options: Sequence[str] | None = None,
    cc: str | None = None,
) -> None:
    """Links object files, such as those of `module.save`, into a shared library."""
    from loopwright.codegen.export import link

    paths = [
        str(Path(x).absolute())
        for x in ([objects] if isinstance(objects, str | os.PathLike) else objects)
    ]
    with temporary_folder() as folder:
        library = folder / "output"
        link.link_shared(library, [*paths, *(options or ())], link.compiler(cc), Path.cwd())
        write_atomically(Path(output), library.read_bytes(), 0o777)
