"""Makes small tensors take the ways that large ones take, and those of other processors."""

import contextlib
from unittest import mock

from stepfuse.bridge.tensors import products
from stepfuse.nn.head import embedding, hooks, sweep
from stepfuse.nn.layers import attention, cross_entropy, gates, linear, norms
from stepfuse.nn.routing import Route

PROCESSORS = {
    "avx2": products.Processor(native_bfloat16=False, prefers_onednn=False, has_pairs=False),
    "zen5": products.Processor(
        native_bfloat16=True, prefers_onednn=True, has_pairs=products.processor().has_pairs, is_zen=True
    ),
}
ONE_TILE = sweep.Chunking(1, 128, 52, 1 << 24)  # a GPU's way


def routes():
    modules = (cross_entropy, gates, norms)
    return [value for module in modules for value in vars(module).values() if isinstance(value, Route)]


@contextlib.contextmanager
def at_any_size():
    """Every layer is ours, and the head has several ragged tiles each way."""
    with contextlib.ExitStack() as stack:
        for owner, changes in [
            (attention, {"_FEWEST_SCORES": 0, "_FEWEST_QUERIES": 0}),
            (embedding, {"_SMALLEST": 0}),
            (linear, {"_FEWEST": 0}),
            (hooks, {"_FEWEST_LOGITS": 0}),
            (sweep, {"_CHUNKING": {"cpu": sweep.Chunking(1, 128, 52, 50), "cuda": ONE_TILE}}),
            (products, {"_FEWEST_FOR_ONEDNN": 0}),
            *[(route, {"forced": True}) for route in routes()],
        ]:
            stack.enter_context(mock.patch.multiple(owner, **changes))
        yield


def on_processor(name):
    return mock.patch.object(products, "processor", lambda: PROCESSORS[name])


def nodes(tensor):
    """The names of the autograd nodes behind a tensor."""
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return [node.name() for node in seen]


def has_fused_head(loss):
    return "_HeadLossBackward" in nodes(loss)


def is_compiled(tensor):
    return any(name.startswith("Pointwise") for name in nodes(tensor))
