"""Makes a change to a table whole or absent, wherever Ctrl-C, a signal handler or a fork cuts in.

All that can fail is worked out first, and leaves the table alone. What remains is a list of plain writes,
which give the same result however often they are begun again. So whoever finds them unfinished repeats them.
"""

import operator
from collections.abc import Callable
from typing import Any


class Change:
    """Writes that have not been made yet. No value may be a view of memory that the change writes."""

    def __init__(self) -> None:
        self._writes: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Adds a call, which must be safe to repeat at any later point of the change."""
        self._writes.append((function, arguments))

    def put(self, target: Any, where: Any, values: Any) -> None:
        """Adds `target[where] = values`."""
        self.call(operator.setitem, target, where, values)

    def set(self, owner: Any, **attributes: Any) -> None:
        """Adds assignments to an object's attributes, in the order given."""
        for name, value in attributes.items():
            self.call(setattr, owner, name, value)

    def apply(self) -> None:
        for function, arguments in self._writes:
            function(*arguments)
