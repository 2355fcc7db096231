"""Random nested states. One seed gives one structure, whose values, and now and then parts, can be made to differ."""

import collections
import copy
import random

import numpy
import torch
from torch import nn

from .node import same

KEYS = ["a", "b", "params", "state", 0, 7]
DTYPES = ["float32", "float64", "int64", "bool"]
OPTIMIZERS = [torch.optim.AdamW, torch.optim.RMSprop, lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9)]


class Builder:
    def __init__(self, seed, values, changes):
        self._structure = random.Random(seed)
        self._values = numpy.random.default_rng([seed, values])
        self._chance = random.Random(f"changes {seed}")
        self._changes = changes
        self.has_changed = False
        self.held = []
        """What a load must fill in place."""

    def state(self):
        return {key: self._value(2) for key in self._structure.sample(KEYS, 3)}

    def _pick(self, options):
        """The seed's choice, or another."""
        choice = self._structure.randrange(len(options))
        if self._chance.random() < self._changes:
            self.has_changed = True
            choice = (choice + 1) % len(options)
        return options[choice]

    def _value(self, depth):
        kinds = [self._tensor, self._array, self._views, self._training, self._plain]
        containers = [self._mapping, self._sequence] * 2 if depth else []
        value = self._structure.choice(kinds + containers)(depth)
        if isinstance(value, torch.Tensor | numpy.ndarray | set | collections.deque):
            self.held.append(value)
        return value

    def _array(self, _=None):
        shape, dtype = self._pick([(3,), (2, 2), (1,)]), self._pick(DTYPES)
        return (self._values.integers(0, 99, shape) / 4).astype(dtype)

    def _tensor(self, _=None):
        return torch.tensor(self._array())

    def _views(self, _):
        base = self._structure.choice([torch.tensor, numpy.array])(self._values.integers(0, 99, (4, 4)) / 4)
        views = [base, base[:2], base[:, 1], base.T, base[1:3, ::2]]
        chosen = self._structure.sample(views, 3)
        chosen[1] = self._pick([lambda each: each, lambda each: each + 1])(chosen[1])
        self.held += chosen
        return chosen

    def _training(self, _):
        torch.manual_seed(self._values.integers(99))
        width = self._pick([2, 3])
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=self._pick([True, False])))
        model.register_buffer("table", torch.rand(width))
        if self._pick([True, False]):
            model[1].weight = model[0].weight
        optimizer = self._pick(OPTIMIZERS)(model.parameters())
        for _ in range(self._values.integers(3)):
            model(torch.rand(2)).sum().backward()
            optimizer.step()
        self.held += [model, optimizer]
        return {"model": model, "optimizer": optimizer}

    def _plain(self, _):
        numbers = self._values.integers(0, 9, self._values.integers(4)).tolist()
        return self._pick([sum, list, set, collections.Counter, str, tuple, collections.deque])(numbers)

    def _mapping(self, depth):
        values = {key: self._value(depth - 1) for key in self._structure.sample(KEYS, 2)}
        values[f"only in {self._values.integers(99)}"] = 1
        return self._structure.choice([dict, collections.OrderedDict])(values)

    def _sequence(self, depth):
        values = [self._value(depth - 1) for _ in range(2)]
        return self._structure.choice([list, tuple])(values)

    def everything_in(self, value):
        yield value
        if isinstance(value, dict | list | tuple):
            for each in value.values() if isinstance(value, dict) else value:
                yield from self.everything_in(each)


def snapshot(value):
    """A copy in plain values and tensors, which `same` can compare."""
    if hasattr(value, "state_dict"):
        return snapshot(value.state_dict())
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, numpy.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, numpy.ndarray):
        return torch.tensor(value.copy()) if value.dtype.kind in "bif" else value.tolist()
    if isinstance(value, torch.Tensor):
        return value.dequantize() if value.is_quantized else value.detach().to_dense().clone()
    if isinstance(value, dict):
        return {key: snapshot(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [snapshot(each) for each in value]
    return copy.deepcopy(value)


def is_as_saved(loaded, saved):
    """The values are quarters, so a cast that is allowed changes none."""
    if isinstance(saved, torch.Tensor):
        return isinstance(loaded, torch.Tensor) and loaded.tolist() == saved.tolist()
    if isinstance(saved, dict) and isinstance(loaded, dict):
        return loaded.keys() == saved.keys() and all(is_as_saved(loaded[key], saved[key]) for key in saved)
    if isinstance(saved, list) and isinstance(loaded, list):
        return len(loaded) == len(saved) and all(map(is_as_saved, loaded, saved))
    return same(loaded, saved)
