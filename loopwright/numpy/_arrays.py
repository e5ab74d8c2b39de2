"""The names that arrays pickled by earlier releases refer to, kept so that those files load."""

from loopwright.numpy._core.arrays import Role, new_array

__all__ = ["Role", "new_array"]
