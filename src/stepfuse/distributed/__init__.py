"""Training on many processes, with `torch.distributed` as the engine."""

from stepfuse.bridge.extras import require_torch

require_torch("stepfuse.distributed")

from stepfuse.distributed.adasum import AdaSum
from stepfuse.distributed.embedding import ShardedEmbedding
from stepfuse.distributed.groups import destroy_process_group, get_rank, get_world_size, init_process_group

__all__ = [
    "AdaSum",
    "ShardedEmbedding",
    "destroy_process_group",
    "get_rank",
    "get_world_size",
    "init_process_group",
]
