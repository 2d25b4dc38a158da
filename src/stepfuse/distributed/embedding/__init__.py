"""A hashed table that is spread over ranks."""

from stepfuse.distributed.embedding.table import ShardedEmbedding

__all__ = ["ShardedEmbedding"]
