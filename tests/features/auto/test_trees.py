"""Seeded property tests of finding and replacing tensors, and of sending samples."""

import collections
import pickle
import random
import types

import oracle
import pytest
import torch

from nb_ddp.features.auto import loading
from nb_ddp.features.auto.trees import Tree

Pair = collections.namedtuple("Pair", "first second")
DTYPES = (torch.bool, torch.int16, torch.bfloat16, torch.float64, torch.complex64)


def nested(choose, tensor, depth=3):
    if not depth or choose.random() < 0.2:
        return choose.choice([tensor, tensor, lambda: None, lambda: 1.5, lambda: "text"])()
    a, b = (nested(choose, tensor, depth - 1) for _ in range(2))
    makers = [(a, b), [a, b], {"a": a, 2: b}, Pair(a, b), collections.OrderedDict(a=a, b=b)]
    return choose.choice([*makers, types.SimpleNamespace(a=a, b=b)])


@pytest.mark.parametrize("seed", range(20))
def test_every_tensor_is_replaced_in_a_copy_of_the_same_form(seed):
    tensors = [torch.tensor(each) for each in range(3)]

    def make(pool):
        choose = random.Random(seed)
        return nested(choose, lambda: choose.choice(pool))

    tree = Tree(value := make(tensors))
    rebuilt = tree.rebuilt([each + 10 for each in tree.tensors])
    assert repr(rebuilt) == repr(make([each + 10 for each in tensors]))
    assert Tree(rebuilt).form == tree.form and repr(value) == repr(make(tensors))


@pytest.mark.parametrize("seed", range(20))
def test_samples_arrive_equal_and_without_what_they_are_views_of(seed):
    choose, large = random.Random(seed), torch.randn(200, 30, 7)

    def view():
        rows = large.to(choose.choice(DTYPES))[choose.randrange(200)]
        return choose.choice([rows.T, rows[:0], rows[3, 2], rows[::3, 1]])

    samples = [nested(choose, view, depth=2) for _ in range(3)]
    sent = loading._pickled(samples)
    arrived = Tree(pickle.loads(sent))
    assert arrived.form == Tree(samples).form and len(sent) < large.nbytes / 4
    assert not list(oracle.differences(arrived.tensors, Tree(samples).tensors, 0))
