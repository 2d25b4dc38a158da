"""Where to find the classes that older releases' pickles name.

A pickle refers to a class by its module. Each module here has since moved, and an alias answers for it.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

# For each old module, its stored names and the module that has each now.
_MOVED = {
    "stepfuse.distributed.embedding_exchange": {"Peers": "stepfuse.distributed.embedding.exchange"},
    "stepfuse.lang.storage": {"Storage": __name__},
    "stepfuse.nn.layers.head": {"LinearCrossEntropyLoss": "stepfuse.nn.head.loss"},
    "stepfuse.runtime.keywords": {"Keywords": __name__},
    "stepfuse.runtime.request": {"Controls": __name__},
}


class _Derived:
    """A record that release 0.1.0 worked out from the step keywords and stored. Nothing reads it."""

    def __init__(self, *fields: Any) -> None:
        pass


Controls = Storage = _Derived


class Keywords(dict[str, Any]):
    """The step keywords, which are now stored as a plain dict of those that were given."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update({name: value for name, value in state.items() if not isinstance(value, _Derived)})


class _Alias(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MOVED[self.__name__][name]), name)


def register() -> None:
    """Lets `pickle` import the old modules. Their classes are imported only when a pickle asks for them."""
    sys.modules.update({name: _Alias(name) for name in _MOVED})
