"""Says which extra to install when torch is missing."""

from __future__ import annotations

import importlib


def require_torch(user: str) -> None:
    """Raises ImportError, naming the remedy, unless torch can be imported."""
    try:
        importlib.import_module("torch")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        message = f"{user} needs torch. Install the `torch` extra: pip install 'stepfuse[torch]'."
        raise ModuleNotFoundError(message, name="torch") from None
