"""The optimizers, suites and peers that the benchmark knows by name."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stepfuse.cli.arguments import UsageError
from stepfuse.cli.explain import find_rule, folded
from stepfuse.compiler import printing
from stepfuse.explanation import recipe_for
from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import sqrt
from stepfuse.lang.rule import Rule, rule


@rule(state=("mean", "variance"))
def adabelief(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-3,
    betas: tuple[Value, Value] = (0.9, 0.999),
    eps: Value = 1e-8,
) -> Expr:
    """AdaBelief (Zhuang et al., 2020). It stands for a user's own rule: the library does not have it."""
    b1, b2 = betas
    state.mean = b1 * state.mean + (1 - b1) * grad
    surprise = grad - state.mean
    state.variance = b2 * state.variance + (1 - b2) * surprise * surprise + eps
    mean, variance = state.mean / (1 - b1**state.step), state.variance / (1 - b2**state.step)
    return param - lr * mean / (sqrt(variance) + eps)


CUSTOM = "custom"
DENSE = (
    *("SGD", "Adam", "AdamW", "Adamax", "ASGD", "Adagrad", "Adadelta", "RMSprop", "NAdam", "RAdam", "Rprop"),
    *("Lion", "LAMB", "LARS", "PowerSign", "RowwiseAdagrad", CUSTOM),
)
MATRIX = ("Adafactor", "Muon")
PUBLISHED_RULES = ("AdamWScheduleFree", "AdEMAMix", "Prodigy", "CAME")
PUBLISHED = (*PUBLISHED_RULES, "SOAP")
NOT_DENSE = (*MATRIX, *PUBLISHED, "SparseAdam")
PEERS = (
    "torch.compile",
    "deepspeed",
    "heavyball",
    "torchao",
    "pytorch-optimizer",
    "bitsandbytes",
    "flashoptim",
)


def _is_dense(name: str) -> bool:
    return name not in NOT_DENSE


class Suite(NamedTuple):
    """The module of `suites` that has a function of the suite's name, and the optimizers that it takes."""

    module: str
    summary: str
    takes: Callable[[str], bool] = lambda name: False


SUITES = {
    "dense": Suite("optimizers", "each optimizer against torch's and against the memory limit", _is_dense),
    "mixed": Suite("keywords", "clipping, masters, rounding and 8-bit state: time, and bytes per parameter"),
    "memory": Suite("keywords", "peak memory in backward, with low bits and on disk, and the cost in time"),
    "peaks": Suite("keywords", "peak memory of SmolLM2-135M, or with --shapes llama1b of the 1B Llama"),
    "small": Suite("overheads", "1,000 tensors of 256 elements, and 448 LoRA matrices", _is_dense),
    "changes": Suite("overheads", "steps after a tensor moves or a branch flips"),
    "startup": Suite("overheads", "compile time, the first step, and what a warm step allocates", _is_dense),
    "compat": Suite("optimizers", "MindSpore's and Paddle's optimizers against the memory limit"),
    "sparse": Suite("sparse", "lazy Adam and HashEmbedding", lambda name: name == "SparseAdam"),
    "layers": Suite("layers", "the compiled layers and losses, forward and backward"),
    "head": Suite("head", "the loss head against its products, its memory under each loss, and TRL's step"),
    "matrix": Suite("optimizers", "Adafactor and Muon", MATRIX.__contains__),
    "published": Suite("optimizers", f"{', '.join(PUBLISHED)} and their packages", PUBLISHED.__contains__),
    "peers": Suite("peers", ", ".join(PEERS)),
    "scaling": Suite("overheads", "one thread and two, a tenth of the size, ten times as many", _is_dense),
    "steps": Suite("steps", "whole training steps of fused models: time, memory and the first step"),
    "models": Suite("steps", "the same with checkpointing, an encoder, experts and a diffusion model"),
    "training": Suite("optimizers", "the share of a training step that the optimizer alone saves"),
}


def rule_of(name: str) -> Rule:
    """The rule of a dense optimizer."""
    return adabelief if name == CUSTOM else find_rule(name)


def hypers_of(name: str) -> dict[str, Any]:
    """The arguments that an optimizer is timed with, besides its defaults."""
    return {"SGD": {"momentum": 0.9}, "CAME": {"lr": 2e-4}}.get(name, {})


def bytes_per_element(name: str, dtype: str) -> float:
    """What a dense optimizer's passes read and write."""
    programs = recipe_for(rule_of(name), dtype, hypers_of(name)).programs
    return sum(printing.traffic([stage for program in programs for stage in program.stages]).values())


def canonical(text: str) -> str:
    """An optimizer's name as the tables spell it. `module:name` is kept, once its rule has been traced."""
    if ":" in text:
        users = find_rule(text)
        try:
            recipe_for(users, "float32", {})
        except Exception as error:  # tracing runs the user's function
            raise UsageError(f"{text} cannot be compiled with its defaults: {error}") from None
        return text
    for name in (*DENSE, *NOT_DENSE):
        if folded(name) == folded(text):
            return name
    known = ", ".join((*DENSE, *NOT_DENSE))
    raise UsageError(f"{text!r} is not an optimizer. Give module:name, or one of: {known}.")


def choose_suites(asked: Sequence[str], optimizers: Sequence[str], names_peers: bool) -> list[str]:
    """The suites that were asked for or, failing that, those of the named optimizers and peers."""
    suites = []
    for word in (word.strip().lower() for words in asked for word in words.split(",")):
        if word != "all" and word not in SUITES:
            raise UsageError(f"--suite {word!r} is not a suite. Give `all`, or some of: {', '.join(SUITES)}.")
        suites += list(SUITES) if word == "all" else [word]
    for name in optimizers:
        homes = [key for key, suite in SUITES.items() if suite.takes(name)]
        if not asked:
            suites.append(homes[0])
        elif not set(homes) & set(suites):
            raise UsageError(f"{name} cannot be named for these suites. Drop it, or use: {', '.join(homes)}.")
    if names_peers:
        suites.append("peers")
    return list(dict.fromkeys(suites)) or ["dense"]
