"""The callback for Lightning's `Trainer`."""

from stepfuse.integrations.lightning import StepfuseCallback

__all__ = ["StepfuseCallback"]
