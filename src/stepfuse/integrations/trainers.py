"""What trainers do to an optimizer without a word: they accumulate gradients, and move its state."""

import sys
from collections import OrderedDict, UserDict
from typing import Any

import torch

from stepfuse.runtime import disk
from stepfuse.step.keywords import KEEP_GRADIENTS


def refusal(setting: str) -> RuntimeError:
    """The error for a trainer that will want the gradients after backward."""
    return RuntimeError(
        f"The trainer has {setting}, but in_backward=True would have spent the gradients by then. "
        f"{KEEP_GRADIENTS} Or turn that setting off: max_tensor_norm clips within backward."
    )


def is_accumulating(optimizer: Any) -> bool:
    """Whether this backward pass is not the last before a step. It refuses clipping and a GradScaler.

    A pass that is wrongly taken to accumulate costs only memory: its gradients wait for `step()`.
    """
    if (wrapper := vars(optimizer).get("_lightning_wrapper", lambda: None)()) is not None:
        trainer = wrapper._strategy.lightning_module.trainer
        if trainer.training and trainer.gradient_clip_val:
            raise refusal(f"gradient_clip_val={trainer.gradient_clip_val}")
        if trainer.training and trainer.scaler is not None and trainer.scaler.is_enabled():
            raise refusal("a GradScaler")
        return not trainer.training or trainer.fit_loop._should_accumulate()
    state = sys.modules.get("accelerate.state")  # Hugging Face's Trainer keeps it up to date too
    if state is None or not state.is_initialized():
        return False
    if state.AcceleratorState().mixed_precision == "fp16":
        raise refusal("mixed_precision='fp16', with a GradScaler")
    return not state.GradientState().sync_gradients


class HostState(dict[str, Any]):
    """One parameter's state under `offload`.

    When it resumes, Lightning assigns each entry a copy on the GPU, which offloading is there to spare.
    """

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            held = self.get(name)
            if value.is_meta:  # it has no values to bring back
                value = value if held is None else held
            elif held is not None and disk.holds(held.data_ptr()) and held.shape == value.shape:
                value = held.copy_(value)
                disk.release(held.data_ptr())
            else:
                value = value.cpu()
        super().__setitem__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # files hold plain data


class SavedHostState(UserDict[Any, Any]):
    """All the state in a `state_dict()` under `offload`.

    `accelerator.prepare` copies the tensors in its dicts to the GPU, and leaves other mappings alone.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # which `weights_only=True` can read
