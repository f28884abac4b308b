"""Modules that hold packed weights."""

from mxmm.nn._experts import Experts
from mxmm.nn._linear import Linear

__all__ = ["Experts", "Linear"]
