"""`lw.jit`, which makes a function faster and changes nothing else about it.

There are two tiers, and `tiers.py` chooses between them for each call:

- `deferred/`: Python runs as usual. Array operations are recorded, and run together as native code
  when a value is needed.
- `replayed/`: Python is skipped. A dry run must first prove the function pure, and guards check on
  each call that the outside state it reads has not changed.
"""

from loopwright.transforms.jit.budget import EagerWarning
from loopwright.transforms.jit.function import jit

__all__ = ["EagerWarning", "jit"]
