"""Says which extra to install when torch is missing."""

import importlib

# By path, because a package called stepfuse on the index would be someone else's.
INSTALL_TORCH = "In your clone of stepfuse, run: pip install '.[torch]'"


def require_torch(user: str) -> None:
    """Raises ImportError, naming the remedy, unless torch can be imported."""
    try:
        importlib.import_module("torch")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(f"{user} needs torch. {INSTALL_TORCH}", name="torch") from None
