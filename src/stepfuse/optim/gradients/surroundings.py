"""What else wants the gradients that `in_backward=True` takes: DDP, FSDP1, and trainers that clip or scale.

Each would find no gradient, and carry on without a word. None of them tells an optimizer that it is there, so
they are looked for: wrappers among the live objects, and trainers among the callers of the backward pass.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from stepfuse.bridge.tensors import private


def require_no_replicas(params: Sequence[torch.Tensor]) -> None:
    """Refuses the wrappers that combine gradients only after our hook has seen them."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    own, kind = set(map(id, params)), torch.nn.parallel.DistributedDataParallel
    wrappers = [
        item for item in gc.get_objects() if issubclass(type(item), kind) and "_modules" in vars(item)
    ]
    is_replicated = any(id(param) in own for wrapper in wrappers for param in wrapper.parameters())
    if is_replicated or any(map(private.is_managed_by_fsdp1, params)):
        raise RuntimeError(
            f"in_backward=True cannot run under {'DDP' if is_replicated else 'FSDP1'}, which averages the "
            "gradients after they would have been consumed. Use FSDP2 (fully_shard), or drop in_backward."
        )


def scaler_error() -> RuntimeError:
    return RuntimeError(
        "in_backward=True cannot be used with a GradScaler, which looks at the gradients after backward. "
        "Any update that backward has made took them scaled. Train in bfloat16, or pass loss_scale, "
        "skip_nonfinite=True and offload to the optimizer."
    )


class Trainer(NamedTuple):
    """What the trainer that is running this backward pass will do with its gradients."""

    is_accumulating: Callable[[], bool]
    scaler: Any = None
    clip: Any = None
    clip_setting: str = ""
    clips_by_norm: bool = True

    def require_no_use_of_gradients(self, max_grad_norm: Any) -> None:
        if self.scaler is not None and self.scaler.is_enabled():
            raise scaler_error()
        is_covered = (
            self.clip and self.clips_by_norm and max_grad_norm is not None and max_grad_norm <= self.clip
        )
        if self.clip and self.clip > 0 and not is_covered:
            raise RuntimeError(
                f"The trainer has {self.clip_setting}={self.clip}, but with in_backward=True it would find "
                f"no gradient to clip. Set its {self.clip_setting} to 0, and give the optimizer "
                "max_tensor_norm, or max_grad_norm with offload."
            )


def _callers() -> Iterator[Any]:
    """The objects whose methods have started a backward pass. On a GPU, hooks run in another thread."""
    for innermost in sys._current_frames().values():
        frame: FrameType | None = innermost
        while frame is not None:
            if frame.f_code.co_name in ("backward", "training_step") and "self" in frame.f_code.co_varnames:
                yield frame.f_locals.get("self")
            frame = frame.f_back


def _is_a(found: Any, name: str, *modules: str) -> bool:
    return any(isinstance(found, getattr(sys.modules.get(module), name, ())) for module in modules)


def find_trainer() -> Trainer | None:
    """Hugging Face's Trainer, Accelerate or Lightning, if one of them is running this backward pass."""
    callers = list(_callers())
    for caller in callers:
        if _is_a(caller, "Trainer", "transformers.trainer"):
            return _accelerated(caller.accelerator)._replace(
                clip=caller.args.max_grad_norm, clip_setting="max_grad_norm"
            )
        if _is_a(caller, "LightningModule", "lightning.pytorch", "pytorch_lightning") and caller._trainer:
            return _lightning(caller._trainer)
    accelerators = (caller for caller in callers if _is_a(caller, "Accelerator", "accelerate"))
    return next(map(_accelerated, accelerators), None)


def _accelerated(accelerator: Any) -> Trainer:
    return Trainer(lambda: not accelerator.sync_gradients, accelerator.scaler)


def _lightning(trainer: Any) -> Trainer:
    return Trainer(
        trainer.fit_loop._should_accumulate,
        getattr(trainer.precision_plugin, "scaler", None),
        trainer.gradient_clip_val,
        "gradient_clip_val",
        trainer.gradient_clip_algorithm != "value",
    )
