"""A gradient given as (keys, values) names a table's keys, and not its slots."""

import numpy as np
import pytest
import torch
from support import processes

import stepfuse as sf
from stepfuse.compat import mindspore
from stepfuse.distributed import ShardedEmbedding
from stepfuse.nn import HashEmbedding

KEYS = [500, 900, 1, -3, 2**62]
START = torch.arange(10.0).reshape(5, 2) / 4 + 1


def filled(kind=HashEmbedding, **options):
    table = kind(2, **options)
    table.put(KEYS[:2], START[:2])
    table.put(KEYS[2:], START[2:])
    return table


def by_stepper(params):
    return sf.Stepper(sf.rules.adam, params, lr=0.1, lazy=True).step


ROUTES = {
    "Stepper": by_stepper,
    "Momentum": lambda p: mindspore.Momentum(p, 0.1, 0.9, lazy=True),
    "LazyAdam": lambda p: mindspore.LazyAdam(p, 0.1),
    "LazyAdam with decay": lambda p: mindspore.LazyAdam(p, 0.1, weight_decay=0.5),
}
FORMS = {
    "tensors": lambda keys, values: (torch.tensor(keys), values),
    "a list": lambda keys, values: (keys, values),
    "NumPy": lambda keys, values: (np.array(keys), values.numpy()),
    "a dict": lambda keys, values: {"indices": torch.tensor(keys), "values": values},
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", [HashEmbedding, ShardedEmbedding])
def test_keys_move_as_the_rows_of_a_plain_matrix_do(route, form, kind):
    table, matrix = filled(kind), torch.nn.Parameter(START.clone())
    ours, reference = ROUTES[route]([table.weight]), ROUTES[route]([matrix])
    for rows in ([2], [4, 2, 3, 2], [0, 2]):
        values = torch.randn(len(rows), 2)
        ours([FORMS[form]([KEYS[row] for row in rows], values)])
        reference([(rows, values)])
    torch.testing.assert_close(table.get(KEYS), matrix.detach())
    assert torch.equal(table[900], START[1]) and not torch.equal(table[1], START[2])


def test_a_key_with_no_row_gets_no_gradient_and_a_named_key_stays():
    table = filled(evict_after=1)
    optimizer = mindspore.Momentum(table.parameters(), 1.0, 0.0)
    for keys in ([0, 1], [1, 2]):
        optimizer([(keys, torch.ones(2, 2))])
    assert table.keys().tolist() == [1] and torch.equal(table.values()[0], START[2] - 2)
    optimizer([([], torch.ones(0, 2))])
    assert len(table.keys()) == 0


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "pair",
    [
        ([1, 7], torch.ones(1, 2)),
        ([1], torch.ones(1, 3)),
        ([1.0], torch.ones(1, 2)),
        ([1], torch.ones(1, 2).int()),
    ],
)
def test_a_bad_pair_changes_nothing(route, pair):
    table = filled()
    with pytest.raises((TypeError, ValueError), match="gradient"):
        ROUTES[route]([table.weight])([pair])
    assert torch.equal(table.get(KEYS), START)


def step_on_each_ranks_keys(route):
    rank = sf.distributed.get_rank()
    table, matrix = filled(ShardedEmbedding), torch.nn.Parameter(START.clone())
    ours, reference = ROUTES[route]([table.weight]), ROUTES[route]([matrix])
    for rows in ([[2], [], [4, 2, 0]], [[], [3], []]):
        values = [torch.randn(len(own), 2) for own in rows]
        ours([([KEYS[row] for row in rows[rank]], values[rank])])
        reference([([row for own in rows for row in own], torch.cat(values) / 3)])
    torch.testing.assert_close(table.get(KEYS), matrix.detach())


@pytest.mark.parametrize("route", ["Momentum", "LazyAdam with decay"])
def test_a_sharded_table_averages_the_ranks_pairs_at_the_keys_owners(route):
    processes.run(3, step_on_each_ranks_keys, route)
