"""Cuts a model without rewriting its forward.

Every stage runs the model's own forward from the token ids. Layers before the stage pass their input on, a
hook swaps the received tensor in at the stage's first layer, and the layer after its last ends the call.
Parameters keep their global names.
"""

import functools
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stagerun.data.samples import Pack
from stagerun.models import attention
from stagerun.models.seeds import seed_by
from stagerun.models.skeleton import Reached, Skeleton, layer_input, model_inputs, stand_in

# Packs are computed at their own length, rounded up so that kernels see few shapes.
_LENGTH_STEP = 32


class _Elsewhere(nn.Module):
    """Takes the place of another stage's layer."""

    def __init__(self, layer: nn.Module, ends_call: bool) -> None:
        super().__init__()
        self.ends_call = ends_call
        # A model's forward may read a layer's plain attributes, such as its kind of attention.
        for name, value in vars(layer).items():
            if not name.startswith("_"):
                setattr(self, name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.ends_call:
            raise Reached(layer_input(args, kwargs))
        return layer_input(args, kwargs)


def _start_dense_gradient(table: nn.Embedding, _: Any) -> None:
    """Each pack then adds only the rows that it used, and builds no gradient of the whole table."""
    if table.training and table.weight.requires_grad and table.weight.grad is None:
        table.weight.grad = torch.zeros_like(table.weight, dtype=torch.float32)


class Stage(nn.Module):
    """Takes over the skeleton's model. Its parameters stay on the meta device until they are loaded."""

    def __init__(self, skeleton: Skeleton, layers: range, device: torch.device, budget: int) -> None:
        super().__init__()
        self.model = skeleton.model
        self.skeleton = skeleton
        self.layers = layers
        self.device = device
        self.budget = budget
        self.is_first = layers.start == 0
        self.is_last = layers.stop == len(skeleton.layers)
        self._received: Tensor | None = None
        self._predictors: Tensor | None = None
        self._dropout_key: tuple[int, ...] = ()
        self.tied = self._drop_other_ends()
        """Parameters that the first and the last stage both hold."""
        self._also_on_first = self.tied | {
            name for name in self.stored_buffers() if not skeleton.is_in_layer(name)
        }
        for index, layer in enumerate(skeleton.layers):
            if index in layers:
                layer.register_forward_pre_hook(functools.partial(self._enter, index), with_kwargs=True)
            else:
                skeleton.layers[index] = _Elsewhere(layer, ends_call=index >= layers.stop)
        self.model.get_output_embeddings().register_forward_pre_hook(self._keep_predictors)
        if self.is_first and isinstance(table := self.model.get_input_embeddings(), nn.Embedding):
            table.sparse = True
            table.register_forward_pre_hook(_start_dense_gradient)

    def forward(
        self, pack: Pack, received: Tensor | None = None, dropout_key: tuple[int, ...] = ()
    ) -> Tensor:
        """Hidden states for the next stage. On the last, the logits that predict the labelled tokens."""
        length = min(self.budget, -(-len(pack) // _LENGTH_STEP) * _LENGTH_STEP) or 1
        padding = length - len(pack)
        positions = np.concatenate([*map(np.arange, pack.lengths), np.zeros(padding, int)])
        inputs = model_inputs(
            self.tensor(np.pad(pack.tokens, (0, padding)))[None], self.tensor(positions)[None]
        )
        self._received = None if received is None else received[:, :length]
        self._predictors = self.tensor(np.flatnonzero(pack.labelled) - 1) if self.is_last else None
        self._dropout_key = dropout_key
        seed_by(self.device, *dropout_key)
        try:
            with attention.documents((*pack.lengths, padding) if padding else pack.lengths):
                return self.model(**inputs).logits[0]
        except Reached as reached:
            return reached.hidden
        finally:
            self._received = None

    def tensor(self, integers: np.ndarray) -> Tensor:
        return torch.as_tensor(integers, dtype=torch.long, device=self.device)

    def owns(self, name: str) -> bool:
        """Of the stages that hold a tensor, exactly one counts it and writes it."""
        return self.is_first or name not in self._also_on_first

    def stored_buffers(self) -> dict[str, Tensor]:
        """The buffers that a checkpoint holds."""
        stored = self.model.state_dict()
        return {name: buffer for name, buffer in self.model.named_buffers() if name in stored}

    def _drop_other_ends(self) -> set[str]:
        """Outside the layers, what runs before them is the first stage's, and the rest is the last's."""
        uses = [
            (module, leaf, parameter, module in self.skeleton.entry_modules)
            for name, module in self.model.named_modules()
            if not self.skeleton.is_in_layer(name)
            for leaf, parameter in module.named_parameters(recurse=False)
        ]
        ends = {(parameter, at_entry) for _, _, parameter, at_entry in uses}
        kept = {parameter for parameter, at_entry in ends if (self.is_first if at_entry else self.is_last)}
        for module, leaf, parameter, _ in uses:
            if parameter not in kept:
                delattr(module, leaf)
                setattr(module, leaf, stand_in(parameter, self.device))
        end_count = Counter(parameter for parameter, _ in ends)
        return {name for name, parameter in self.model.named_parameters() if end_count[parameter] == 2}

    def _enter(self, index: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.training:
            seed_by(self.device, *self._dropout_key, index)
        if index != self.layers.start or self._received is None:
            return None
        if args:
            return (self._received, *args[1:]), kwargs
        return args, kwargs | {"hidden_states": self._received}

    def _keep_predictors(self, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        return None if self._predictors is None else (args[0].index_select(1, self._predictors), *args[1:])
