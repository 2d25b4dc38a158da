"""The loss head, which never holds a tokens x words array."""

from stepfuse.nn.head.hooks import describe, install, managed, remove, rewrite
from stepfuse.nn.head.sweep import peak_bytes

__all__ = ["describe", "install", "managed", "peak_bytes", "remove", "rewrite"]
