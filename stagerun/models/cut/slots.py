"""What stands in a model's list of layers while one stage runs the model's forward."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stagerun.models.cut.carried import Carrier, arguments_of
from stagerun.models.cut.skeleton import Reached, Skeleton, layer_input, with_layer_input

RunLayer = Callable[[int, tuple[Any, ...], dict[str, Any]], Any]
"""Gets a layer's index and its arguments."""


class Slot(nn.Module):
    """Stands in for a layer. It has the layer's attributes, because a model's forward may read them."""

    def __init__(self, layer: nn.Module, run: Callable[..., Any], shows_parameters: bool = False) -> None:
        super().__init__()
        vars(self).update(_layer=layer, forward=run)
        # A model's `dtype` is that of its first parameter, and a middle stage has only those of its layers.
        if shows_parameters:
            self._modules["layer"] = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_layer"], name)


class Slots:
    def __init__(self, skeleton: Skeleton) -> None:
        self._skeleton = skeleton
        self._layers = list(skeleton.layers)
        self._passing = [Slot(layer, self._pass_on) for layer in self._layers]

    def arrange(self, shown: Mapping[int, nn.Module]) -> None:
        """Puts these modules into the model's list of layers. All other slots pass their input on."""
        for index, passing in enumerate(self._passing):
            self._skeleton.layers[index] = shown.get(index, passing)

    def for_call(
        self, span: range, hidden: Tensor | None, carrier: Carrier, run: RunLayer
    ) -> dict[int, Slot]:
        """The slots that do more than pass their input on. `hidden` is what the stage has received."""
        last = max(span.stop, carrier.last_layer_with_input())
        # A model may skip a layer, as Llama 3.2 Vision skips those that attend to images. So the first layer
        # that is called takes the hidden state, and there is a spare slot to end the call.
        waiting, sent = [] if hidden is None else [hidden], []

        def earlier(index: int, /, *args: Any, **kwargs: Any) -> Any:
            return carrier.replay(index, arguments_of(args, kwargs), self._pass_on(*args, **kwargs))

        def own(index: int, /, *args: Any, **kwargs: Any) -> Any:
            if waiting:
                args, kwargs = self._with_hidden(waiting.pop(), args, kwargs)
            return run(index, args, kwargs)

        def later(index: int, /, *args: Any, **kwargs: Any) -> Any:
            if waiting:
                args, kwargs = self._with_hidden(waiting.pop(), args, kwargs)
            sent.append(layer_input(args, kwargs))
            if carrier.computes_inputs:
                carrier.with_inputs(index, args, kwargs)
            if index >= last:
                raise Reached(sent[0])
            return self._pass_on(*args, **kwargs)

        roles = dict.fromkeys(range(span.start if carrier.values else 0), earlier) | dict.fromkeys(span, own)
        roles |= dict.fromkeys(range(span.stop, min(last + 2, len(self._layers))), later)
        return {
            index: Slot(self._layers[index], functools.partial(role, index), index in span)
            for index, role in roles.items()
        }

    def _with_hidden(self, received: Tensor, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        # `contiguous` would leave an odd stride on the batch axis, and matmuls choose their kernel by it.
        hidden = received.movedim(0, self._skeleton.token_axis).clone(memory_format=torch.contiguous_format)
        return with_layer_input(hidden, args, kwargs)

    def _pass_on(self, *args: Any, **kwargs: Any) -> Any:
        hidden, outputs = layer_input(args, kwargs), self._skeleton.route.layer_outputs
        return (hidden, *[None] * (outputs - 1)) if outputs else hidden
