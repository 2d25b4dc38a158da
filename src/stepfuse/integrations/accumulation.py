"""Follows a trainer's gradient accumulation, for `in_backward=True` alone.

A pass that is wrongly taken to accumulate costs only memory: its gradients wait for `step()`.
"""

from __future__ import annotations

import sys
from typing import Any

from stepfuse.step.keywords import KEEP_GRADIENTS


def refusal(setting: str) -> RuntimeError:
    """The error for a trainer that will want the gradients after backward."""
    return RuntimeError(
        f"The trainer has {setting}, but in_backward=True would have spent the gradients by then. "
        f"{KEEP_GRADIENTS} Or turn that setting off: max_tensor_norm clips within backward."
    )


def is_accumulating(optimizer: Any) -> bool:
    """Whether another backward pass will come before the step. It refuses clipping and a GradScaler."""
    wrapper = vars(optimizer).get("_lightning_wrapper", lambda: None)()
    if wrapper is not None and (trainer := wrapper._strategy.lightning_module.trainer).training:
        if trainer.gradient_clip_val:
            raise refusal(f"gradient_clip_val={trainer.gradient_clip_val}")
        if trainer.scaler is not None and trainer.scaler.is_enabled():
            raise refusal("a GradScaler")
        return trainer.fit_loop._should_accumulate()
    state = sys.modules.get("accelerate.state")  # Hugging Face's Trainer keeps it up to date too
    if state is None or not state.is_initialized():
        return False
    if state.AcceleratorState().mixed_precision == "fp16":
        raise refusal("mixed_precision='fp16', with a GradScaler")
    return not state.GradientState().sync_gradients
