"""`lw.jit`, which makes a function faster and changes nothing else about it.

There are two tiers, and `tiers.py` chooses between them for each call:

- *Deferred* (`recording.py`, `backward.py`, `segments.py`). Python runs as usual. Array operations
  are recorded, and run together when a value is needed.
- *Replayed* (`dry_run.py`, `replay.py`). Python is skipped. For that, a dry run on a copy of all
  that the function reads (`sandbox.py`) must have met only pure things (`allowed.py`), and those
  reads must still give the same (`guards.py`). The first call is real, and is held against the dry
  run (`witness.py`).
"""

from loopwright.transforms.jit.budget import EagerWarning
from loopwright.transforms.jit.function import jit

__all__ = ["EagerWarning", "jit"]
