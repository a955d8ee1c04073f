"""Runs one of a stage's layers: compiled or not, with gradient checkpointing, and with its side losses."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from stagerun.models import attention, compiling
from stagerun.models.cut.calls import Call
from stagerun.models.cut.carried import Carrier, arguments_of
from stagerun.models.cut.rank_model import RankModel
from stagerun.models.cut.skeleton import layer_input
from stagerun.models.seeds import seed_by
from stagerun.models.side_loss import with_gradient_of


class LayerRunner:
    def __init__(self, model: RankModel, layers: dict[int, nn.Module], recomputed: Container[int]) -> None:
        self._model, self._layers, self._recomputed = model, layers, recomputed
        self.around: Callable[[int, nn.Module, Callable[[], Any]], Any] = lambda _, __, run: run()
        """Wraps each call of a layer, for offloading. It gets the layer's index, the layer, and the call."""
        self.compiled: dict[int, Callable[..., Any]] = {}
        self._compiled_for_training = False

    def compile(self, training: bool) -> None:
        self.compiled = {index: compiling.compiled(layer) for index, layer in self._layers.items()}
        self._compiled_for_training = training

    def run(self, call: Call, carrier: Carrier, index: int, args: Any, kwargs: dict[str, Any]) -> Any:
        model = self._model
        if carrier.carried:
            args, kwargs = carrier.with_inputs(index, args, kwargs)
        input = layer_input(args, kwargs)
        if (tell := model.after_layer_backward) and model.training and call.is_first and input.requires_grad:
            # Autograd runs the latest operations first, so it reaches the input after the whole layer.
            input.register_hook(lambda _: tell(index))
        sides = model.side_losses if model.training else []
        layer = self.compiled[index] if self._fits_graph(call, args, kwargs) else self._layers[index]
        recomputes = model.training and index in self._recomputed
        kwargs_again = carrier.with_own_mappings(kwargs) if recomputes else kwargs
        has_run = False

        def run(*args: Any) -> tuple[Any, list[Tensor | None]]:
            """Recomputation calls this again during the backward pass, so it sets up its own context."""
            nonlocal has_run
            own_kwargs, has_run = kwargs_again if has_run else kwargs, True
            if model.training:
                seed_by(model.device, *call.work.key, index)
            for side in sides:
                # A recomputation stops once it has the tensors that it needs, and leaves records behind.
                side.forget()
            with attention.documents(call.lengths, call.decode_batch, call.shared):
                output = layer(*args, **own_kwargs)
            return output, [side.sums_of_last_layer(call.lengths[: call.documents]) for side in sides]

        def run_first() -> Any:
            if recomputes:
                return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)
            return run(*args)

        output, sums = self.around(index, self._layers[index], run_first)
        carrier.note_results(index, arguments_of(args, kwargs), output)
        return self._with_side_losses(output, sums, call.work.step_tokens, input) if sides else output

    def _fits_graph(self, call: Call, args: Any, kwargs: dict[str, Any]) -> bool:
        if not self.compiled:
            return False
        if call.decode_batch:
            return compiling.takes_any_length(sum(call.lengths), args, kwargs)
        is_full = sum(call.lengths) == self._model.budget
        return is_full and self._model.training == self._compiled_for_training and not call.shared

    def _with_side_losses(self, output: Any, sums: list[Tensor | None], tokens: int, input: Tensor) -> Any:
        model, hidden = self._model, output if isinstance(output, Tensor) else output[0]
        alone = any(side.alone for side in model.side_losses)
        total = torch.zeros((), device=model.device, requires_grad=True)
        for side, own in zip(model.side_losses, sums, strict=True):
            if own is not None:
                loss = side.count(own / tokens)
                total = total + loss if side.alone or not alone else total
        if not any(it is not None and it.requires_grad for it in (hidden, *sums)):
            return output
        # FSDP gathers a layer's weights only when the backward pass reaches its output.
        hidden = with_gradient_of(total, hidden, input if alone and not model.sharded else None)
        return hidden if isinstance(output, Tensor) else (hidden, *output[1:])
