"""Finds the cases of a parametrised test that add no new pair of values."""

from collections import defaultdict
from itertools import combinations


def remainder(rows):
    """The indices of rows that can go, while the others still hold every pair of values."""
    pairs = {index: set(combinations(enumerate(row), 2)) for index, row in enumerate(rows)}
    missing = set().union(*pairs.values())
    while missing:
        missing -= pairs.pop(max(pairs, key=lambda index: len(pairs[index] & missing)))
    return list(pairs)


def _row(item):
    """A value for each axis. Names that are listed together are one axis, so no such case is lost.

    Values are told apart by identity, since 1 equals True and a list has no hash.
    """
    values = {name: id(value) for name, value in item.callspec.params.items()}
    row = []
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        row.append(tuple(values.pop(name) for name in names))
    return [*row, *values.values()]


def beyond_pairs(items):
    """Those of pytest's items that a pairwise cover of each test leaves out."""
    tests = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec"):
            tests[item.parent, item.originalname].append(item)
    for cases in tests.values():
        rows = [_row(case) for case in cases]
        if len(rows[0]) > 2:
            yield from (cases[index] for index in remainder(rows))
