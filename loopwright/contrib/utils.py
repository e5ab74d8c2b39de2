"""TVM's `tvm.contrib.utils`: temporary folders."""

import shutil
import tempfile
import weakref
from pathlib import Path

from loopwright.files import writing_temporaries


class TempDirectory:
    """A temporary folder, deleted by `remove()` or when this object is garbage collected."""

    def __init__(self) -> None:
        with writing_temporaries():
            self.temp_dir = tempfile.mkdtemp(prefix="loopwright-")
        self.path = Path(self.temp_dir)
        self.remove = weakref.finalize(self, shutil.rmtree, self.temp_dir, ignore_errors=True)

    def relpath(self, name: str) -> str:
        """Returns the path of the file `name` in the folder."""
        return str(self.path / name)

    def listdir(self) -> list[str]:
        return sorted(path.name for path in self.path.iterdir())


tempdir = TempDirectory
