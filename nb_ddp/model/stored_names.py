"""Numbers for the classes and functions of ours that a pickled variable mentions.

Pickle writes the number in place of the name, so a stored run opens after the code has moved.
When something here moves, change its line. A number is never changed or used again.
"""

import copyreg
import io
import pickle
from typing import Any

_FIRST_CODE = 0x6E620000
_NAMES = """
1 base.buffers Span
2 base.buffers Stripes
3 model.delta Edge
10 state.kinds.base Geometry
11 state.kinds.adapted Adapted
12 state.kinds.adapted TrainingArguments
13 state.kinds.arrays Array
14 state.kinds.arrays View
15 state.kinds.arrays MappedFile
16 state.kinds.arrays ObjectArray
17 state.kinds.chunks Lists state.kinds.batches
18 state.kinds.chunks Sets state.kinds.batches
19 state.kinds.chunks Dicts state.kinds.batches
20 state.kinds.chunks Attributes state.kinds.batches
21 state.kinds.chunks Slots state.kinds.batches
22 state.kinds.chunks Tuples state.kinds.batches
23 state.kinds.chunks Instances state.kinds.batches
24 state.kinds.chunks Row state.kinds.batches
25 state.kinds.classes Class
26 state.kinds.code Named
27 state.kinds.code HookedStep
28 state.kinds.code Module
29 state.kinds.code MadeModule
30 state.kinds.code Function
31 state.kinds.code Cell
32 state.kinds.code Own
33 state.kinds.containers Value
34 state.kinds.containers Frozen
35 state.kinds.containers Collection
36 state.kinds.containers Mapping
37 state.kinds.containers Instance
38 state.kinds.containers ModuleGlobal
39 state.kinds.reduced Reduced
40 state.kinds.reduced Lookup
41 state.kinds.reduced Cached
42 state.kinds.sealed Sealed
43 state.kinds.shards Joined
44 state.kinds.shards Sharded
45 state.kinds.tensors Storage
46 state.kinds.tensors Tensor
47 state.kinds.tensors Module
48 state.kinds.tensors Optimizer
49 state.kinds.adapted StoodFor
50 state.kinds.adapted Traveller
51 state.kinds.reduced Handled
60 state.kinds.reduced _bind
61 state.kinds.reduced _view
62 state.kinds.reduced _cache
63 state.kinds.reduced _closed_file
64 state.kinds.reduced _be_own_dict
65 state.kinds.reduced _dead_reference
66 state.kinds.reduced _look_up
67 compat.adapters.trackers KernelsRun
"""
"""Each line has a number, a module and a name, then the old module in format 1 if it has moved."""

Address = tuple[str, str]
NUMBERED: set[Address] = set()
_MOVED: dict[Address, Address] = {}
for _number, _module, _name, *_earlier in map(str.split, _NAMES.strip().splitlines()):
    NUMBERED.add(_address := (f"nb_ddp.{_module}", _name))
    _MOVED |= {(f"nb_ddp.{each}", _name): _address for each in _earlier}
    copyreg.add_extension(*_address, _FIRST_CODE + int(_number))


def current(module: str, name: str) -> Address:
    """Returns the current location of a class or function that a run stored in format 1 names."""
    return _MOVED.get((module, name), (module, name))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*current(module, name))


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()
