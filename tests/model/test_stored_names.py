"""A stored run names no class of ours, so that code can move."""

import collections
import importlib
import sys
import types

import numpy
import pytest
import torch

from nb_ddp.base.buffers import BufferWriter
from nb_ddp.model import stored_names
from nb_ddp.state import pack_copy, unpack_copy
from nb_ddp.state.kinds.base import Kind


def descendants(cls):
    return [each for child in cls.__subclasses__() for each in (child, *descendants(child))]


def test_every_kind_that_can_travel_has_a_number_and_every_number_leads_somewhere():
    kinds = {(each.__module__, each.__qualname__) for each in descendants(Kind)}
    bases = {"Keyed", "Chunked", "Memory"}
    assert {name for _, name in kinds - stored_names.NUMBERED} == bases
    for module, name in stored_names.NUMBERED:
        assert getattr(importlib.import_module(module), name).__module__ == module


@pytest.mark.parametrize(
    "value",
    [
        torch.nn.Linear(2, 2),
        [{"n": n} for n in range(200)],
        numpy.arange(6).reshape(2, 3)[:, 1:],
        {"a": 1}.keys(),
        types.MethodType(collections.Counter.total, collections.Counter("aab")),
        sys,
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_record_has_no_name_of_ours(value):
    delta = pack_copy("value", value, BufferWriter(inline=True), {})
    assert b"nb_ddp" not in delta.records
    assert type(unpack_copy(delta, {})["value"]) is type(value)
