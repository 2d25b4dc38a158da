"""Finds a model's heads, and hooks them so that they give lazy logits.

A hook only marks one operand. The module's own `forward` still runs, and the product that takes the marked
operand is the head.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from stepfuse.bridge.tensors import private, private_sharded, private_traced, products
from stepfuse.nn.fused import PLAIN
from stepfuse.nn.head import embedding
from stepfuse.nn.head.lazy import instances, lazy_linear, mapped
from stepfuse.nn.head.source import FUSED, Status
from stepfuse.nn.layers.linear import linear, product_dtype
from stepfuse.nn.routing import is_eager

_ATTRIBUTE = "_stepfuse_head"  # of a hooked module
_MANY_WORDS = 1024
_FEWEST_LOGITS = 1 << 17  # below this, our own time would show
_TRANSPOSES = (Tensor.t, torch.t, Tensor.T.__get__, Tensor.mT.__get__, Tensor.transpose, torch.transpose)  # type: ignore[attr-defined]
_PRODUCTS = (Tensor.matmul, Tensor.__matmul__, torch.matmul, Tensor.mm, torch.mm)
_LINEAR_EQUATION = re.compile(r"([\w.]+)(\w),(\w)\2->\1\3")  # such as btd,vd->btv
_CASTS = (Tensor.to, Tensor.float, Tensor.type_as)
_PRODUCT_NAMES = {"linear", "matmul", "mm", "einsum", "T", "mT", "t", "transpose"}
_LOSS_NAMES = {"cross_entropy", "log_softmax", "logsumexp"}


def are_few(tokens: int, weight: Tensor, is_widened: bool) -> bool:
    """Whether the head stays plain. With so few tokens, a copy of the weight would outweigh its loss.

    But where products are taken in a wider type, the plain head makes a larger copy itself.
    """
    return tokens * len(weight) < _FEWEST_LOGITS or (4 * tokens <= weight.shape[1] and not is_widened)


def head_linear(
    status: Status, is_sharded: bool, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`linear(input, weight, bias)`, lazily where that pays. Training and evaluation choose alike."""
    dtype = product_dtype(input, weight, bias)
    if dtype is None or len(weight) <= max(weight.shape[1], 2) or len(weight) > 1 << 24:
        return functional.linear(input, weight, bias)
    tokens = input.shape[:-1].numel()
    is_few = are_few(tokens, weight, products.is_widened(dtype, input.device))
    if torch.is_grad_enabled():
        status.tell(not is_few, f"the logits of {tokens} tokens are too few to avoid" if is_few else FUSED)
    if is_few or input.shape[1:-1] == (1,):  # one token of each sequence, which generation reads whole
        return linear(input, weight, bias)
    return lazy_linear(input, weight, bias, dtype, status, is_sharded)


class _Marked(Tensor):
    """An operand on its way to a head or to a lookup. To any other call it is the tensor that it marks."""

    plain: Tensor
    mark: _Mark

    @classmethod
    @private.untraced_once_imported
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        marked = instances((args, kwargs), _Marked)
        if not marked:  # they are in some other container
            with private.without_subclass_dispatch():
                return func(*args, **kwargs or {})
        # A checkpoint that began since a mark was made would run again without it.
        marked = [tensor for tensor in marked if tensor.mark.packing == private.saved_tensor_hooks()]
        is_first = bool(marked and args) and args[0] is marked[0]
        args, kwargs = mapped((args, kwargs or {}), _Marked, lambda tensor: tensor.plain)
        if not marked:
            return func(*args, **kwargs)
        mark = marked[0].mark
        if func is functional.embedding:
            return embedding.embedding(*args, **kwargs)
        head = functools.partial(head_linear, mark.hook.status, mark.is_sharded)
        if func is functional.linear:
            return head(*args, **kwargs)
        if func in _PRODUCTS and mark.transposes is not None and not (is_first or kwargs):
            return head(args[0], mark.transposes)
        if func is torch.einsum and len(args) == 3 and _LINEAR_EQUATION.fullmatch(args[0].replace(" ", "")):
            return head(*args[1:])
        result = func(*args, **kwargs)
        if is_first and func in _TRANSPOSES and result.ndim == 2 and result.shape != args[0].shape:
            return _marked(result, mark._replace(transposes=args[0]))
        if is_first and func in _CASTS and type(result) in PLAIN and mark.transposes is None:
            return _marked(result, mark)
        return result


class _Mark(NamedTuple):
    hook: Hook
    is_sharded: bool
    packing: object
    transposes: Tensor | None = None


def _marked(tensor: Tensor, mark: _Mark) -> Tensor:
    marked = tensor.as_subclass(_Marked)
    marked.plain, marked.mark = tensor, mark
    return marked


class Hook:
    """The hooks of one module. They hold no reference to it, and are copied and pickled with it.

    Args:
        role: "head" or "lookup", whose input is marked; or "owner", whose code multiplies by a table itself.
        tables: The paths of those tables, which are marked while the owner runs.
    """

    def __init__(self, module: nn.Module, role: str, status: Status, tables: Sequence[str] = ()) -> None:
        self.role, self.status, self.tables = role, status, list(tables)
        self.handles = [module.register_forward_pre_hook(self.before)]
        if self.tables:
            self.handles.append(module.register_forward_hook(self.after, always_call=True))
        vars(module)[_ATTRIBUTE] = self

    def before(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if torch.compiler.is_dynamo_compiling() and self.role == "lookup":
            return None
        if torch.compiler.is_dynamo_compiling() and private_traced.must_capture_whole():
            self.status.tell(False, "its logits are computed, since torch.compile has fullgraph=True")
            return None
        return self._mark(module, args)

    @private.untraced
    def _mark(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        mark = _Mark(self, private_sharded.is_under_fsdp(module), private.saved_tensor_hooks())
        for holder, name in self._places(module):
            table = dict(holder.named_parameters(recurse=False, remove_duplicate=False)).get(name)
            # An instance's attribute hides the parameter from the module's code, and not from `parameters()`.
            if table is not None and is_eager(table) and not isinstance(vars(holder).get(name), _Marked):
                is_sharded = private_sharded.is_under_fsdp(holder)
                vars(holder)[name] = _marked(table, mark._replace(is_sharded=is_sharded))
        if self.tables or not (args and type(args[0]) is Tensor and is_eager() and private.is_plain(args[0])):
            return None
        if self.role == "head" and private.watches_output(module) and not mark.is_sharded:
            self.status.tell(False, "its hooks need the logits")
            return None
        return _marked(args[0], mark), *args[1:]

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        if not (torch.compiler.is_dynamo_compiling() and private_traced.must_capture_whole()):
            self._unmark(module)

    @private.untraced_once_imported
    def _unmark(self, module: nn.Module) -> None:
        for holder, name in self._places(module):
            if isinstance(marked := vars(holder).get(name), _Marked) and marked.mark.hook is self:
                del vars(holder)[name]

    def _places(self, module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
        for path, _, name in (table.rpartition(".") for table in self.tables):
            with contextlib.suppress(AttributeError):  # the model has been edited since
                yield module.get_submodule(path), name


def hook_of(module: nn.Module) -> Hook | None:
    return vars(module).get(_ATTRIBUTE)


def named_heads(model: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    """Each module that names its head, as Hugging Face's do, with that head."""
    heads = []
    for module in model.modules():
        if callable(getattr(type(module), "get_output_embeddings", None)):
            with contextlib.suppress(AttributeError, NotImplementedError):
                heads.append((module, module.get_output_embeddings()))  # type: ignore[operator]
    return [(module, head) for module, head in heads if isinstance(head, nn.Module)]


def _widening(linears: list[nn.Linear]) -> list[nn.Linear]:
    """The linear layers with more outputs than inputs, whose outputs no later one could take."""
    last_taker = {layer.in_features: index for index, layer in enumerate(linears)}
    return [
        layer
        for index, layer in enumerate(linears)
        if layer.out_features > layer.in_features and last_taker.get(layer.out_features, -1) < index
    ]


def _multiplied_tables(module: nn.Module, tables: set[int]) -> list[str]:
    """The paths of the tables that a module's own code may multiply by. A wrong guess changes no result."""
    names: set[str] = set()
    for kind in type(module).__mro__:
        methods = (
            [] if kind.__module__.startswith("torch.") else filter(inspect.isfunction, vars(kind).values())
        )
        for code in filter(None, (getattr(inspect.unwrap(method), "__code__", None) for method in methods)):
            names.update(code.co_names if _PRODUCT_NAMES.intersection(code.co_names) else ())
    found = module.named_parameters(remove_duplicate=False) if names else []
    return [path for path, param in found if id(param) in tables and path.rpartition(".")[2] in names]


def install(model: nn.Module) -> None:
    """Hooks the layers that probably give logits, and the embeddings that are tied to them."""
    remove(model)
    modules = dict(model.named_modules())
    lookups = [module for module in modules.values() if isinstance(module, nn.Embedding)]
    heads = list(dict.fromkeys(head for _, head in named_heads(model)))
    owners: dict[str, list[str]] = {}
    if not heads:
        linears = [module for module in modules.values() if isinstance(module, nn.Linear)]
        widening, words = _widening(linears), {lookup.num_embeddings for lookup in lookups}
        heads = [layer for layer in widening if layer.out_features in words]
        matrices = [param for module in lookups + heads for param in module.parameters() if param.ndim == 2]
        tables = {id(matrix) for matrix in matrices if len(matrix) > matrix.shape[1]}
        owners = {name: paths for name, m in modules.items() if (paths := _multiplied_tables(m, tables))}
        if not (heads or owners):
            heads = [last for last in linears[-1:] if last in widening and last.out_features >= _MANY_WORDS]
    tied, status = {param for head in heads for param in head.parameters()}, Status()
    for head in heads:
        Hook(head, "head", Status())
    for name, module in modules.items():  # an owner's method may be called by any module above it
        prefix = f"{name}." if name else ""
        below = [owner for owner in owners if f"{owner}.".startswith(prefix)]
        paths = list({f"{owner}.{path}".lstrip(".") for owner in below for path in owners[owner]})
        if paths and hook_of(module) is None:
            Hook(module, "owner", status, sorted(path.removeprefix(prefix) for path in paths))
            tied.update(map(model.get_parameter, paths))
    for lookup in lookups:
        if hook_of(lookup) is None and not tied.isdisjoint(lookup.parameters()):
            Hook(lookup, "lookup", status)


def remove(model: nn.Module) -> None:
    """Undoes `install`."""
    for module in model.modules():
        if (hook := vars(module).pop(_ATTRIBUTE, None)) is not None:
            hook._unmark(module)
            for handle in hook.handles:
                handle.remove()


def managed(model: nn.Module) -> set[nn.Module]:
    """The modules that `install` has hooked."""
    return {module for module in model.modules() if hook_of(module) is not None}


def describe(model: nn.Module) -> list[tuple[str, bool, str]]:
    """For the report: each such module's name, whether it is fused, and a note. Heads come last."""
    lookups, heads = [], {}
    replaced = {head for owner, head in named_heads(model) if "forward" in vars(owner)}
    for name, module in model.named_modules():
        if (hook := hook_of(module)) is not None and hook.role == "lookup":
            lookups.append((name, True, "its gradient joins that of the tied head"))
        elif hook is not None and module in replaced and not hook.status.has_run:
            heads[id(hook.status)] = name, False, "loss head: the model's new forward has not run it"
        elif hook is not None:
            heads[id(hook.status)] = name, hook.status.is_fused, f"loss head: {hook.status.note}"
    return [*lookups, *heads.values()]


def rewrite(module: fx.GraphModule) -> set[fx.Node]:
    """Makes a captured graph's heads lazy. Returns the nodes from there on, which must stay torch's calls.

    A head is a linear layer that is tied to a lookup, or leads to a softmax, and to no other product.
    """
    kept: set[fx.Node] = set()
    for node in module.graph.find_nodes(op="call_function", target=functional.linear):
        weight = node.args[1] if len(node.args) > 1 else None
        if not isinstance(weight, fx.Node) or (example := weight.meta.get("example_value")) is None:
            continue
        if type(example.shape[0]) is not int or example.shape[0] < _MANY_WORDS:
            continue
        after = {node}
        for other in module.graph.nodes:
            if not after.isdisjoint(other.all_input_nodes):
                after.add(other)
        names = {getattr(other.target, "__name__", other.target) for other in after - {node}}
        is_tied = any(user.target is functional.embedding for user in weight.users)
        if (is_tied or names & _LOSS_NAMES) and not names & {"linear", "matmul", "addmm"}:
            node.target, kept = _captured_head(Status()), kept | after
    return kept


def _captured_head(status: Status) -> Callable[..., Tensor]:
    def lazy_head(*args: Any, **kwargs: Any) -> Tensor:
        may_be_sharded = torch.distributed.is_available() and torch.distributed.is_initialized()
        return head_linear(status, may_be_sharded, *args, **kwargs)

    return lazy_head
