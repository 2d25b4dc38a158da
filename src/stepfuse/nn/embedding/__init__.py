"""An embedding table that takes any int64 key and grows on demand."""

from stepfuse.nn.embedding.table import HashEmbedding

__all__ = ["HashEmbedding"]
