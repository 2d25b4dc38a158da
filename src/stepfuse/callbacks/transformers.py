"""The callback for Hugging Face's `Trainer`."""

from stepfuse.integrations.transformers import StepfuseCallback

__all__ = ["StepfuseCallback"]
