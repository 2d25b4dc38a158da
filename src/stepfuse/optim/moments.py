"""Adam and its relatives."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse import rules
from stepfuse.lang.rule import Rule
from stepfuse.optim.core.base import FusedOptimizer, own_arguments
from stepfuse.optim.core.published import CountingOptimizer, check_optional
from stepfuse.optim.core.ranges import BETAS, COMMON, EPSILON, RATE, Range, Ranges
from stepfuse.optim.core.step_keywords import StepKeywords
from stepfuse.rules.steps import taking


class Adam(FusedOptimizer):
    """Adam (Kingma and Ba, 2015), as in `torch.optim.Adam`.

    `w -= lr * m / (sqrt(v) + eps)`, where `m` and `v` are bias-corrected averages of `g` and `g ** 2`.
    Unlike torch's, it also takes sparse gradients.

    Example:
        >>> optimizer = Adam(torch.nn.Linear(4, 2).parameters(), lr=3e-4)
    """

    _rule = rules.adam
    _torch_scalars = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        defaults = own_arguments(locals())
        if isinstance(betas, Iterable):  # torch takes a list or a tensor of two, and keeps a tuple
            defaults["betas"] = tuple(betas)
        super().__init__(params, defaults, keywords)
        if not any(all(isinstance(beta, kind) for beta in betas) for kind in (float, Tensor)):
            raise ValueError(f"betas must be either both floats or both Tensors, not {betas}. Convert one.")


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as in `torch.optim.AdamW`.

    `w *= 1 - lr * weight_decay`, then Adam.

    Example:
        >>> optimizer = AdamW(torch.nn.Linear(4, 2).parameters(), lr=3e-4, max_grad_norm=1.0)
    """

    _rule = rules.adamw

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, **own_arguments(locals()), decoupled_weight_decay=True, **keywords)

    def _rule_of(self, group: Mapping[str, Any]) -> Rule:
        return rules.adamw if group.get("decoupled_weight_decay", True) else rules.adam

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # an Adam checkpoint says otherwise
            group["decoupled_weight_decay"] = True


class Adamax(FusedOptimizer):
    """Adam under the infinity norm (Kingma and Ba, 2015), as in `torch.optim.Adamax`.

    `u = max(beta2 * u, abs(g) + eps)`; `w -= lr * m / u`, where `m` is the bias-corrected average of `g`.

    Example:
        >>> optimizer = Adamax(torch.nn.Linear(4, 2).parameters(), lr=1e-3)
    """

    _rule = rules.adamax
    _torch_scalars = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)


class NAdam(FusedOptimizer):
    """Adam with Nesterov momentum (Dozat, 2016), as in `torch.optim.NAdam`.

    Adam's `m` becomes a mix of `g` and the next step's momentum, under the schedule
    `mu = beta1 * (1 - 0.5 * 0.96 ** (t * momentum_decay))`.

    Example:
        >>> optimizer = NAdam(torch.nn.Linear(4, 2).parameters(), lr=1e-3)
    """

    _rule = rules.nadam
    _ranges: ClassVar[Ranges] = {**COMMON, "momentum_decay": Range()}
    _torch_scalars = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)


class RAdam(FusedOptimizer):
    """Rectified Adam (Liu et al., 2020), as in `torch.optim.RAdam`.

    `w -= lr * m` while `v` rests on too few gradients, and then Adam's step times a factor that rises to 1.

    Example:
        >>> optimizer = RAdam(torch.nn.Linear(4, 2).parameters(), lr=3e-4)
    """

    _rule = rules.radam
    _torch_scalars = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)


class SparseAdam(FusedOptimizer):
    """Adam on the rows that a sparse gradient names, as in `torch.optim.SparseAdam`.

    `eps` is added before the bias correction. It refuses dense gradients: `Adam(lazy=True)` takes both kinds.

    Example:
        >>> optimizer = SparseAdam(torch.nn.Linear(4, 2).parameters(), lr=1e-2)
    """

    _rule = rules.sparse_adam
    _ranges: ClassVar[Ranges] = {**COMMON, "lr": RATE._replace(ends="(]"), "eps": EPSILON._replace(ends="(]")}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        if not keywords.setdefault("lazy", True):
            raise ValueError("lazy=False cannot apply to SparseAdam, which is lazy by definition. Use Adam.")
        super().__init__(params, own_arguments(locals()), keywords)

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        for index, param in enumerate(group["params"]):
            if param.is_sparse:
                raise ValueError(
                    f"SparseAdam requires dense parameter tensors, but parameter {index} is sparse. "
                    "Call to_dense()."
                )
            if param.is_complex():
                raise ValueError(
                    f"SparseAdam does not support complex parameters, such as parameter {index}. "
                    "Use Adam(lazy=True)."
                )

    def _check_gradients(self, params: list[Tensor], grads: list[Tensor | None]) -> None:
        for position, grad in enumerate(grads):
            if grad is not None and not grad.is_sparse:
                raise RuntimeError(
                    f"SparseAdam does not support dense gradients, such as parameter {position}'s. "
                    "Use Adam(lazy=True)."
                )

    def state_dict(self) -> dict[str, Any]:
        """torch's layout, in which this optimizer alone counts steps in an int."""
        saved = super().state_dict()
        states = dict(saved["state"])
        for key in (key for group in saved["param_groups"] for key in group["params"]):
            if states.get(key, {}).get("step") is not None:
                states[key] = {**states[key], "step": int(states[key]["step"])}
        return {**saved, "state": states}


class LAMB(FusedOptimizer):
    """Layer-wise adaptive moments (You et al., 2020).

    `u = m / (sqrt(v) + eps) + weight_decay * w` with Adam's moments; `w -= lr * |w| / |u| * u`. The ratio is
    1 if either norm is zero.

    Example:
        >>> optimizer = LAMB(torch.nn.Linear(4, 2).parameters(), lr=2e-3)
    """

    _rule = rules.lamb

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        maximize: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)


class AdEMAMix(CountingOptimizer):
    """AdEMAMix (Pagliardini et al., 2024): Adam with a second, much slower momentum.

    `w -= lr * (m / (1 - beta1 ** t) + alpha * slow) / (sqrt(v / (1 - beta2 ** t)) + eps)`.
    Arguments and checkpoints are those of pytorch-optimizer 4.1.0.

    Args:
        betas: For the fast momentum, the second moment and the slow momentum.
        weight_decouple: Shrink the weights as AdamW does, in place of adding to the gradient.
        fixed_decay: Do not multiply that shrinking by `lr`.
        t_alpha_beta3: The number of steps over which `alpha` and the third beta warm up.
        cautious: Leave out the fast momentum where its sign is not the gradient's.
        stable_adamw: Lower a tensor's rate while its second moment is out of date.

    Example:
        >>> optimizer = AdEMAMix(torch.nn.Linear(4, 2).parameters(), t_alpha_beta3=10_000)
    """

    _rule = taking(rules.ademamix, "step")
    _ranges: ClassVar[Ranges] = {
        **COMMON,
        "betas": [*BETAS, Range(0, 1, complaint="Invalid beta parameter at index 2")],
        "alpha": Range(),
        "step": Range(),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        weight_decouple: bool = False,
        fixed_decay: bool = False,
        alpha: float = 5.0,
        t_alpha_beta3: float | None = None,
        eps: float = 1e-8,
        maximize: bool = False,
        foreach: bool | None = None,
        *,
        cautious: bool = False,
        stable_adamw: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, {**own_arguments(locals()), "step": 0}, keywords)

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_optional(group, {"t_alpha_beta3": Range(ends="(]")})
        if group["t_alpha_beta3"] is not None and 0 in (group["betas"][0], group["betas"][2]):
            raise ValueError(
                f"betas={group['betas']} cannot be combined with t_alpha_beta3, whose warm-up takes the "
                "logarithms of the first and the third. Give both a value above 0."
            )
