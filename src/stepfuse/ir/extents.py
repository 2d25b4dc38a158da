"""Extents: the axes along which a value varies.

An extent is written as the set of axes that the value *lacks*, counted from the end as in broadcasting. So a
row's mean has the extent `{-1}` and a column's `{-2}`, whatever the number of axes before those.
"""

import math
from typing import TypeAlias

Extent: TypeAlias = frozenset[int]
Shape: TypeAlias = tuple[int, ...]

ELEMENT: Extent = frozenset()  # one value for each element
TENSOR: Extent = frozenset(range(-64, 0))  # one value for the whole tensor: a scalar
# Not a set of axes: a whole array, whose shape only the array library knows. Library calls give these.
ARRAY: Extent = frozenset({0})


def lacking(axes: Extent, ndim: int) -> Extent:
    """The extent without these axes, among `ndim` in all."""
    return TENSOR if axes.issuperset(range(-ndim, 0)) else axes


def shape_at(extent: Extent, shape: Shape) -> Shape:
    """The shape of a value with this extent: the axes that it lacks stay, with size 1."""
    if not extent:
        return shape
    return tuple([1 if axis in extent else size for axis, size in enumerate(shape, -len(shape))])


def size_along(axes: Extent, shape: Shape) -> int:
    """The product of the sizes of some axes."""
    return math.prod([size for axis, size in enumerate(shape, -len(shape)) if axis in axes])


def extent_within(shape: Shape, common: Shape) -> Extent:
    """The extent of an array that broadcasts to a common shape."""
    padded = (1,) * (len(common) - len(shape)) + shape
    return frozenset(axis for axis in range(-len(common), 0) if padded[axis] != common[axis])


def describe(extent: Extent) -> str:
    """What there is one value for, in words."""
    names = {ELEMENT: "element", TENSOR: "tensor", frozenset({-1}): "row", frozenset({-2}): "column"}
    names[ARRAY] = "element of its own shape"
    return names.get(extent) or f"slice along axes {tuple(sorted(extent))}"
