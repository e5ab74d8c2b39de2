"""`numpy.testing`, which takes our arrays as it is."""

from numpy.testing import *  # noqa: F403
