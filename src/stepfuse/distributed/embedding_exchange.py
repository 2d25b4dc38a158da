"""The name under which pickles of release 0.1.0 look for a sharded table's ranks."""

from stepfuse.distributed.embedding.exchange import Peers

__all__ = ["Peers"]
