"""Re-exports `numpy.testing`, which accepts Loopwright arrays unchanged."""

from numpy.testing import *  # noqa: F403
