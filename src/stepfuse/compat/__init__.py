"""Other frameworks' optimizers, with their signatures and results. docs/porting.md says where they differ."""

from stepfuse.bridge.extras import require_torch

require_torch("stepfuse.compat")

from stepfuse.compat import mindspore, paddle

__all__ = ["mindspore", "paddle"]
