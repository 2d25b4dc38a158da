"""Which layers become lazy heads, and how they fare under checkpoints, compilers and FSDP2."""

import contextlib
import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from support import processes
from support.layers import at_any_size, has_fused_head, nodes, on_processor
from support.models import WORDS, Plain, assert_alike, batch, gradients, outcome, tiny
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from stepfuse.bridge.tensors import products
from stepfuse.nn import head


def loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def pair(plain):
    fused = copy.deepcopy(plain)
    head.install(fused)
    return fused, plain


def itself(value):
    return value


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(WORDS, 16)
        self.mix = nn.Sequential(nn.Linear(16, WORDS), nn.Tanh(), nn.Linear(WORDS, 16))

    def project(self, hidden):
        return F.linear(hidden, self.tokens.weight)

    def forward(self, input_ids, labels, attention_mask=None):
        return loss(self.project(self.mix(self.tokens(input_ids))), labels)


class Transposed(Tied):
    def project(self, hidden):
        return hidden @ self.tokens.weight.float().T


class Summed(Tied):
    def project(self, hidden):
        return torch.einsum("btd, vd -> btv", hidden, self.tokens.weight)


class Projection(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.table = weight

    def forward(self, hidden):
        return torch.matmul(hidden, self.table.t())


class Shared(Tied):
    def __init__(self):
        super().__init__()
        self.out = Projection(self.tokens.weight)

    def project(self, hidden):
        return self.out(hidden)


@pytest.mark.parametrize("kind", [Tied, Transposed, Summed, Shared])
def test_a_head_that_is_written_as_a_product(kind):
    fused, plain = pair(kind())
    names = nodes(fused(**batch()))
    assert "_HeadLossBackward" in names and "_EmbeddingBackward" in names
    assert_alike(outcome(fused, loss_of=itself), outcome(plain, loss_of=itself))
    assert type(fused.tokens.weight) is nn.Parameter and len(head.describe(fused)) == 2
    assert has_fused_head(pickle.loads(pickle.dumps(fused))(**batch()))
    with pytest.raises(IndexError):
        fused(batch()["input_ids"] + WORDS, None)
    assert type(fused.tokens.weight) is nn.Parameter
    head.remove(fused)
    assert not head.managed(fused) and not has_fused_head(fused(**batch()))


def test_a_model_without_a_head_is_not_hooked():
    model = nn.Sequential(nn.Embedding(2048, 8), nn.Linear(8, 2048), nn.Linear(2048, 1024))
    head.install(model)
    assert not head.managed(model)


@pytest.mark.parametrize("kind", ["bart", "bert", "gemma2", "t5"])
def test_hugging_faces_heads(kind):
    fused, plain = pair(tiny(kind))
    assert has_fused_head(fused(**batch()).loss)
    assert_alike(outcome(fused), outcome(plain))


def test_generation_computes_the_last_token_alone():
    fused, plain = pair(tiny("llama").eval())
    found = []
    for model in (fused, plain):
        with torch.inference_mode():
            logits = model(batch()["input_ids"]).logits
            last = logits[:, -1]
            last /= 0.7
            found.append(last.topk(3))
            assert model is plain or logits.memory.values is None
    torch.testing.assert_close(*found)
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(*(model.generate(batch()["input_ids"], **options) for model in (fused, plain)))


def test_logits_from_evaluation_outlive_any_change():
    fused, plain = pair(Plain())
    with torch.no_grad():
        found, expected = fused(**batch()), plain(**batch())
        fused.head.weight.data.neg_()
        fused.head.bias.zero_()
    torch.testing.assert_close(found + 0, expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight[77, 3].mul_(1.0001),
        lambda weight: weight.neg_(),
        lambda weight: weight[:2].copy_(weight[:2].flip(0)),
        lambda weight: weight.copy_(weight.roll(2, 1)),
        lambda weight: weight[-1, -1].add_(1),
    ],
)
def test_any_write_through_data_is_noticed(change):
    model = pair(nn.Sequential(nn.Linear(16, 4100)))[0]
    logits = model(torch.randn(40, 16))
    change(model[0].weight.data)
    for read in (lambda: logits.argmax(-1), logits.tolist, logits[0].tolist):
        with pytest.raises(RuntimeError, match="changed in place"):
            read()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", ["head and loss", "loss", "head", "tied head and loss"])
@pytest.mark.filterwarnings("ignore:The fused head computes all its logits")
def test_checkpoints(inside, reentrant):
    def again(function, *args):
        return checkpoint(function, *args, use_reentrant=reentrant)

    class Model(Tied):
        def __init__(self):
            super().__init__()
            self.head = None if "tied" in inside else nn.Linear(16, WORDS)

        def forward(self, input_ids, labels, attention_mask=None):
            hidden, project = self.tokens(input_ids), self.head or self.project
            if inside == "loss":
                return again(loss, project(hidden), labels)
            if inside == "head":
                return loss(again(project, hidden), labels)
            return again(lambda hidden: loss(project(hidden), labels), hidden)

    assert_alike(*(outcome(model, loss_of=itself) for model in pair(Model())))


def test_nothing_is_held_by_a_cycle():
    model = pair(Plain())[0]
    gc.collect()
    gc.disable()
    try:
        logits = model(**batch())
        value = loss(logits.float()[:, 1:] / 2, batch()["labels"][:, 1:]) + logits[:, -1].square().sum()
        source, weight = weakref.ref(logits.memory.form.sources[0]), weakref.ref(model.head.weight)
        del logits
        with mock.patch.object(type(source()), "_copy_weight", side_effect=AssertionError):
            value.backward()
        assert source() is None
        del model, value
        assert weight() is None
    finally:
        gc.enable()


@contextlib.contextmanager
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("build", [lambda: Plain(loss), Tied, Plain], ids=["inside", "tied", "outside"])
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own, after any graph break
def test_torch_compile(build, fullgraph):
    fused, plain = pair(build())

    def loss_of(value):
        return loss(value, batch()["labels"]) if value.ndim else value

    with fresh_compiler():
        compiled = torch.compile(fused, backend="aot_eager", fullgraph=fullgraph)
        assert has_fused_head(loss_of(compiled(**batch()))) == (not fullgraph)
        assert head.describe(fused)[-1][1] == (not fullgraph)
        loss_of(compiled(**batch())).backward()
    loss_of(plain(**batch())).backward()
    assert_alike(gradients(fused), gradients(plain))


def test_a_captured_graph_is_rewritten(monkeypatch):
    def backend(module, inputs):
        assert head.rewrite(module)
        module.recompile()
        return module

    monkeypatch.setattr(head.hooks, "_MANY_WORDS", WORDS)
    model = Tied()
    with fresh_compiler():
        found = torch.compile(model, backend=backend)(**batch())
    assert has_fused_head(found)
    torch.testing.assert_close(found, model(**batch()))


def on_each_rank(is_alone):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    found = []
    for model in pair(nn.Sequential(nn.Embedding(WORDS, 16), nn.RMSNorm(16), nn.Linear(16, WORDS, False))):
        for module in (model[2], model) if is_alone else (model,):
            fully_shard(module, reshard_after_forward=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        with at_any_size():
            for step in range(2):
                optimizer.zero_grad()
                given = batch(2 * step + torch.distributed.get_rank())
                logits = model(given["input_ids"])
                logits /= 0.7
                value = loss(logits, given["labels"]) + step * logits.logsumexp(-1).mean()
                assert has_fused_head(value) == (not found)
                value.backward()
                optimizer.step()
        found.append({name: grad.full_tensor() for name, grad in gradients(model).items()})
    assert_alike(*found)


@pytest.mark.parametrize("is_alone", [False, True])
def test_fsdp2_with_the_loss_outside(is_alone):
    processes.run(2, on_each_rank, is_alone)


@pytest.mark.parametrize(("processor", "is_fused"), [("avx2", True), ("zen5", False)])
def test_few_tokens_are_fused_where_the_plain_head_would_widen_its_weight(processor, is_fused):
    with on_processor(processor):
        is_widened = products.working_dtype(torch.bfloat16, torch.device("cpu")) is torch.float32
        layer = nn.Linear(64, 2048, dtype=torch.bfloat16)
        head.install(layer)
        found = loss(layer(torch.randn(2, 4, 64, dtype=torch.bfloat16)), torch.zeros(2, 4, dtype=torch.long))
    assert has_fused_head(found) == is_widened == is_fused
