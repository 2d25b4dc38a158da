"""The loss head on Triton's row kernel. On a GPU it waits for nothing, and can be captured."""

import copy
from unittest import mock

import pytest
import torch
from support.layers import ONE_TILE, at_any_size, has_fused_head
from support.models import assert_alike, gradients
from torch.nn import functional as F

from stepfuse.nn import head
from stepfuse.nn.head import sweep

LOSSES = {
    "one kernel": lambda z, y: F.cross_entropy(3 * z.tanh(), y, label_smoothing=0.1) + z.argmax(-1).sum(),
    "torch's kernels": lambda z, y: F.cross_entropy(z.sigmoid(), y) + F.cross_entropy(z, y),
    "two kernels": lambda z, y: (z.softmax(-1) * z.log_softmax(-1)).sum() + F.cross_entropy(z, y),
}


def models(device, width=8, words=70, dtype=torch.float32):
    plain = torch.nn.Sequential(torch.nn.Embedding(words, width), torch.nn.Linear(width, words))
    plain[1].weight = plain[0].weight
    fused = copy.deepcopy(plain.to(device, dtype))
    head.install(fused)
    return fused, plain


@pytest.mark.parametrize("name", LOSSES)
def test_chunks_of_whole_rows_follow_torch(device, name):
    tokens, found = torch.randint(70, (15,), device=device), []
    with at_any_size(), mock.patch.dict(sweep._CHUNKING, {"cpu": ONE_TILE}):
        for model in models(device):
            loss = LOSSES[name](model(tokens), tokens.roll(1).where(tokens % 5 > 0, -100))
            assert has_fused_head(loss) == (not found)
            (0.3 * loss).backward()
            found.append({"loss": loss.detach(), **gradients(model)})
    assert_alike(*found)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LOSSES)
def test_a_graph_replays_with_other_labels(name):
    fused, plain = models("cuda", 64, 5000)
    tokens, labels = torch.randint(5000, (2, 5000), device="cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        LOSSES[name](fused(tokens), labels).backward()
    fused.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        LOSSES[name](fused(tokens), labels).backward()
    labels[:900] = -100
    graph.replay()
    LOSSES[name](plain(tokens), labels).backward()
    assert_alike(gradients(fused), gradients(plain), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [256, 1024, 4096, 16384])
def test_the_peak_is_never_above_torchs(tokens):
    ids, peaks = torch.randint(32000, (tokens,), device="cuda"), []
    for model in models("cuda", 2048, 32000, torch.bfloat16) * 2:  # the first round warms the libraries
        torch.cuda.reset_peak_memory_stats()
        F.cross_entropy(model(ids).float(), ids).backward()
        peaks.append(torch.cuda.max_memory_allocated())
        model.zero_grad()
    assert peaks[2] <= peaks[3]
