"""Checks answers, then times the calls that are right. Every suite gets its rows from here."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from benchmarks import checks, timing
from benchmarks.rows import Row

Key = TypeVar("Key")


class Entry(NamedTuple):
    """A call to time. Only a rival that computes something else may lack a check."""

    call: timing.Call
    copies: int = 1
    check: checks.Check | None = None


def _verdict(name: str, entry: Entry, slack: float = 0) -> Row:
    answer = entry.call(0)
    if entry.check is None:
        return {}
    error = entry.check.error(answer)
    fault = {} if error <= max(entry.check.allowed, slack) else {"fault": f"{name} is wrong"}
    return {f"{name}_error": round(error, 5), **fault}


def contest(
    ours: Mapping[Key, Entry], rivals: Mapping[str, Entry], **effort: Any
) -> dict[Key, Row]:
    """For each of `ours`, a row of `NAME_us`, `NAME_error` and `fault`, for "mxmm" and the rivals.

    Rivals whose names start with the same word share a column, which gets the fastest. `effort`
    goes to `timing.compare`.
    """
    rows = {key: _verdict("mxmm", entry) for key, entry in ours.items()}
    right = [key for key in ours if "fault" not in rows[key]]
    if not right:
        return rows
    shared: Row = {}
    faults, accepted = set(), []
    for name, entry in ((name.split()[0], entry) for name, entry in rivals.items()):
        try:
            shared |= _verdict(name, entry, checks.RIVALS)
        except Exception as failure:  # rivals refuse with errors of many types
            shared["fault"] = f"{name} failed: {failure!r:.200}"
        if "fault" in shared:
            faults.add(shared.pop("fault"))
        else:
            accepted.append((f"{name}_us", entry))
    entries = [ours[key] for key in right] + [entry for _, entry in accepted]
    times = [round(us, 2) for us in timing.compare([entry[:2] for entry in entries], **effort)]
    for (column, _), us in zip(accepted, times[len(right) :], strict=True):
        shared[column] = min(us, shared.get(column, math.inf))
    if faults:
        shared["fault"] = "; ".join(sorted(faults))
    return rows | {
        key: {"mxmm_us": us} | shared | rows[key] for key, us in zip(right, times, strict=False)
    }


def duel(ours: Entry, rivals: Mapping[str, Entry], **effort: Any) -> Row:
    """`contest` with one call of ours."""
    return contest({0: ours}, rivals, **effort)[0]
