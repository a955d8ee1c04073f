"""What a stage's boundary carries besides the hidden state.

A layer can get tensors from three other places: from what runs before the layers (Gemma's per-layer inputs),
from an earlier layer's outputs (GLM's chosen keys), and from a mapping that an earlier layer wrote to
(Gemma's shared keys and values). `trace` finds them in the plain model. On a later stage, the stand-in for
the earlier layer puts each where that layer would have, and the model's own forward takes it from there.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

Arguments = dict[int | str, Any]
"""The arguments of one call of a layer, by position or by name."""


@dataclass(frozen=True)
class Carried:
    kind: Literal["input", "output", "shared"]
    layer: int
    """The layer that produced it or, for an input, the first layer that gets it."""
    place: tuple[Any, ...]
    """Its path of indices and keys in that layer's arguments or outputs."""
    token_axis: int
    uses: tuple[tuple[int, tuple[Any, ...]], ...] = ()
    """The layers that read it, each with its place among their arguments."""

    def crosses(self, first_layer: int) -> bool:
        """Whether the stage that begins with this layer must receive it."""
        return (self.kind == "input" or self.layer < first_layer) and first_layer <= self.uses[-1][0]


def arguments_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    return dict(enumerate(args)) | kwargs


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.update(map(id, tree_leaves((args, kwargs))))
        return function(*args, **kwargs or {})


def trace(layers: nn.ModuleList, run: Callable[[], Any], tokens: int) -> tuple[Carried, ...]:
    """Finds the carried tensors. `run` calls the plain model, with gradients, on `tokens` tokens."""
    reads, numbers = _Reads(), {layer: number for number, layer in enumerate(layers)}
    found: list[Carried] = []
    # By id: the tensor, kept alive so that its id is not reused, and its index in `found`.
    latest: dict[int, tuple[Tensor, int]] = {}
    given: dict[tuple[Any, ...], Tensor] = {}

    def note(tensor: Any, kind: Any, layer: int, place: tuple[Any, ...]) -> None:
        if isinstance(tensor, Tensor) and list(tensor.shape).count(tokens) == 1:
            latest[id(tensor)] = tensor, len(found)
            found.append(Carried(kind, layer, place, list(tensor.shape).index(tokens)))

    def before(layer: nn.Module, args: Any, kwargs: Any) -> None:
        arguments = arguments_of(args, kwargs)
        given.clear()
        given.update(_tensors_in(arguments))
        del given[(0,) if args else ("hidden_states",)]
        for place, tensor in given.items():
            # A tensor with no gradient, such as a rotary table, is computed by every stage itself.
            is_shared = isinstance(arguments[place[0]], MutableMapping)
            if not is_shared and tensor.requires_grad and id(tensor) not in latest:
                note(tensor, "input", numbers[layer], place)
        reads.seen = set()

    def after(layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        others = output[1:] if isinstance(output, tuple | list) else ()
        used = reads.seen | set(map(id, others))
        for place, tensor in given.items():
            if id(tensor) in used and id(tensor) in latest:
                number = latest[id(tensor)][1]
                found[number] = replace(found[number], uses=(*found[number].uses, (numbers[layer], place)))
        for place, tensor in _tensors_in(arguments_of(args, kwargs)):
            if given.get(place) is not tensor and len(place) > 1:
                note(tensor, "shared", numbers[layer], place)
        for index, tensor in enumerate(others, 1):
            note(tensor, "output", numbers[layer], (index,))

    with contextlib.ExitStack() as hooks, reads:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(after, with_kwargs=True))
        run()
    return tuple(it for it in found if it.uses)


def _tensors_in(arguments: Arguments) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    for name, argument in arguments.items():
        if isinstance(argument, Tensor):
            yield (name,), argument
        elif isinstance(argument, tuple):
            yield from (((name, i), it) for i, it in enumerate(argument) if isinstance(it, Tensor))
        elif isinstance(argument, MutableMapping) and isinstance(name, str):
            for key, entry in argument.items():
                if isinstance(entry, Tensor):
                    yield (name, key), entry
                elif isinstance(entry, tuple):
                    yield from (((name, key, i), it) for i, it in enumerate(entry) if isinstance(it, Tensor))


@dataclass
class Carrier:
    """The carried tensors of one call of the model's forward, each with its tokens first."""

    carried: Sequence[Carried]
    computes_inputs: bool
    """True on the first stage, which alone has the weights that compute the per-layer inputs."""
    values: dict[int, Tensor] = field(default_factory=dict)

    def last_layer_with_input(self) -> int:
        """The first stage runs the model's forward up to this layer, to collect all the inputs."""
        inputs = [it.layer for it in self.carried if it.kind == "input" and self.computes_inputs]
        return max(inputs, default=0)

    def with_inputs(self, layer: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Returns a layer's arguments. The first stage records the inputs, and later ones swap them in."""
        arguments = arguments_of(args, kwargs)
        for number, it in enumerate(self.carried):
            if it.kind == "input" and self.computes_inputs and it.layer == layer:
                self._note(number, _at(arguments, it.place))
            elif it.kind == "input" and not self.computes_inputs:
                for name, *index in (place for user, place in it.uses if user == layer):
                    value = self._value(number)
                    arguments[name] = _with_item(arguments[name], index[0], value) if index else value
        return tuple(arguments[index] for index in range(len(args))), {key: arguments[key] for key in kwargs}

    def note_results(self, layer: int, arguments: Arguments, output: Any) -> None:
        for number, it in self._made_by(layer):
            self._note(number, _at(output if it.kind == "output" else arguments, it.place))

    def replay(self, layer: int, arguments: Arguments, output: Any) -> Any:
        """Restores what a layer on an earlier stage produced. `output` is that of its stand-in."""
        for number, it in self._made_by(layer):
            if number not in self.values:
                continue
            if it.kind == "output":
                output = _with_item(output, it.place[0], self._value(number))
            elif len(it.place) == 2:
                arguments[it.place[0]][it.place[1]] = self._value(number)
            else:
                mapping, key, index = arguments[it.place[0]], *it.place[1:]
                mapping[key] = _with_item(mapping.get(key, ()), index, self._value(number))
        return output

    def with_own_mappings(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Copies the shared mappings, so that a recomputation sees them as they were, and changes none."""
        shared = {place[0] for it in self.carried if it.kind == "shared" for _, place in it.uses}
        return {
            name: copy.copy(value) if name in shared and isinstance(value, MutableMapping) else value
            for name, value in kwargs.items()
        }

    def _made_by(self, layer: int) -> list[tuple[int, Carried]]:
        return [
            (number, it) for number, it in enumerate(self.carried) if it.kind != "input" and it.layer == layer
        ]

    def _note(self, number: int, value: Tensor) -> None:
        self.values[number] = value.movedim(self.carried[number].token_axis, 0)

    def _value(self, number: int) -> Tensor:
        return self.values[number].movedim(0, self.carried[number].token_axis).contiguous()


def _at(tree: Any, place: tuple[Any, ...]) -> Any:
    for key in place:
        tree = tree[key]
    return tree


def _with_item(items: Sequence[Any], index: int, value: Any) -> tuple[Any, ...]:
    longer = [*items, *[None] * (index + 1 - len(items))]
    longer[index] = value
    return tuple(longer)


class TokenForm(NamedTuple):
    """The shape and dtype of one token's part of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return torch.Size(self.shape).numel()


def to_wire(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Concatenates the floats into one tensor, and any integers into another. A single gradient
    then comes back, even if only the hidden state needs one."""
    floats = [it.reshape(len(it), it.shape[1:].numel()) for it in tensors if it.is_floating_point()]
    integers = [
        it.reshape(len(it), it.shape[1:].numel()).int() for it in tensors if not it.is_floating_point()
    ]
    return tuple(torch.cat(parts, 1) for parts in (floats, integers) if parts)


def from_wire(received: Sequence[Tensor], forms: Sequence[TokenForm]) -> list[Tensor]:
    columns = {}
    for is_float, tensor in zip((True, False), received, strict=False):
        sizes = [form.size for form in forms if form.dtype.is_floating_point == is_float]
        columns[is_float] = iter(tensor.split(sizes, 1))
    return [
        next(columns[form.dtype.is_floating_point]).reshape(-1, *form.shape).to(form.dtype) for form in forms
    ]
