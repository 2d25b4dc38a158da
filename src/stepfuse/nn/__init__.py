"""Layers and losses under torch's names, and `pointwise` for your own."""

from stepfuse.bridge.extras import require_torch

require_torch("stepfuse.nn")
