"""A value in a checkpoint's JSON, which knows where it came from when it has to be refused."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}


@dataclass(frozen=True)
class Entry:
    """`value` is None if the key is absent or null. An entry is true if its value is."""

    value: Any
    file: str
    key: str = ""

    @classmethod
    def read(cls, file: Path) -> Entry:
        """The object in a JSON file."""
        try:
            value = json.loads(file.read_bytes(), object_hook=_special_float)
        except ValueError as error:
            raise ValueError(f"{file} is not valid JSON: {error}") from None
        entry = cls(value, str(file))
        entry.of(dict)
        return entry

    def __bool__(self) -> bool:
        return bool(self.value)

    def __getitem__(self, key: str) -> Entry:
        value = None if self.value is None else self.of(dict).get(key)
        return Entry(value, self.file, f"{self.key}.{key}" if self.key else key)

    def items(self) -> list[tuple[str, Entry]]:
        """The members of an object; none if it is absent."""
        return [] if self.value is None else [(key, self[key]) for key in self.of(dict)]

    def values(self) -> list[Entry]:
        """The members of an object, without their keys."""
        return [member for _, member in self.items()]

    def elements(self) -> list[Entry]:
        """The elements of a list; none if it is absent."""
        values = [] if self.value is None else self.of(list)
        return [Entry(value, self.file, f"{self.key}[{i}]") for i, value in enumerate(values)]

    def of(self, kind: type[T]) -> T:
        """The value, which must be a dict, list or str."""
        if not isinstance(self.value, kind):
            self.refuse(f"it must be {_KINDS[kind]}")
        return self.value

    def choose(self, options: Mapping[Any, T], note: str = "") -> T:
        """What `options` holds for the value. Lists are looked up as tuples."""
        value = tuple(self.value) if isinstance(self.value, list) else self.value
        if value not in list(options):  # a dict cannot be hashed
            names = ", ".join(json.dumps(option) for option in options if option is not None)
            self.refuse(f"mxmm reads only {names}{note}")
        return options[value]

    def expect(self, *values: Any, note: str = "") -> None:
        """Raises unless the value is one of `values`."""
        self.choose(dict.fromkeys(values), note)

    def refuse(self, reason: str) -> NoReturn:
        """Raises an error that names the file, the key and the value."""
        found = "missing" if self.value is None else reprlib.repr(self.value)
        raise ValueError(f"{self.file}: {self.key or 'the content'} is {found}; {reason}")


def _special_float(members: dict[str, Any]) -> Any:
    # transformers writes Inf and NaN, which JSON lacks, as {"__float__": "Infinity"}.
    return float(members["__float__"]) if list(members) == ["__float__"] else members
