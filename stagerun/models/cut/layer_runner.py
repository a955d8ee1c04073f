"""Runs one of a stage's layers: compiled or not, with gradient checkpointing, and with its side losses."""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from stagerun.models import attention, compiling
from stagerun.models.cut import layer_trial
from stagerun.models.cut.calls import Call
from stagerun.models.cut.carried import Carrier, arguments_of
from stagerun.models.cut.rank_model import RankModel
from stagerun.models.cut.skeleton import layer_input, with_layer_input
from stagerun.models.kernels import trial
from stagerun.models.seeds import seed_by
from stagerun.models.side_loss import with_gradient_of


class LayerRunner:
    def __init__(self, model: RankModel, layers: dict[int, nn.Module], recomputed: Container[int]) -> None:
        self._model, self._layers, self._recomputed = model, layers, recomputed
        self.around: Callable[[int, nn.Module, Callable[[], Any]], Any] = lambda _, __, run: run()
        """Wraps each call of a layer, for offloading. It gets the layer's index, the layer, and the call."""
        self.compiled: dict[int, Callable[..., Any]] = {}
        self._compiled_for_training = False
        self._tried_on_cache: set[int] = set()

    def compile(self, training: bool) -> None:
        self.compiled = {index: compiling.compiled(layer) for index, layer in self._layers.items()}
        self._compiled_for_training = training

    @property
    def compiles_packs(self) -> bool:
        return bool(self.compiled) and self._model.training == self._compiled_for_training

    def run(self, call: Call, carrier: Carrier, index: int, args: Any, kwargs: dict[str, Any]) -> Any:
        model = self._model
        if carrier.carried:
            args, kwargs = carrier.with_inputs(index, args, kwargs)
        input = layer_input(args, kwargs)
        if (tell := model.after_layer_backward) and model.training and call.is_first and input.requires_grad:
            # Autograd runs the latest operations first, so it reaches the input after the whole layer.
            input.register_hook(lambda _: tell(index))
        sides = model.side_losses if model.training else []
        fits = index in self.compiled and self._fits_graph(call, args, kwargs)
        if fits and (call.work.is_warm_up or (call.decode_batch and index not in self._tried_on_cache)):
            self._try_compiled(call, carrier, index, args, kwargs)
        layer = self.compiled[index] if fits and index in self.compiled else self._layers[index]
        recomputes = model.training and index in self._recomputed
        kwargs_again = carrier.with_own_mappings(kwargs) if recomputes else kwargs
        # The layer may put its results in these. A graph that held on to them would never be freed.
        unused = [kwargs]

        def run(*args: Any) -> tuple[Any, list[Tensor | None]]:
            """Recomputation calls this again during the backward pass, so it sets up its own context."""
            output = self._call(layer, call, index, args, unused.pop() if unused else kwargs_again)
            return output, [side.sums_of_last_layer(call.lengths[: call.documents]) for side in sides]

        def run_first() -> Any:
            if recomputes:
                return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)
            return run(*args)

        output, sums = self.around(index, self._layers[index], run_first)
        carrier.note_results(index, arguments_of(args, kwargs), output)
        return self._with_side_losses(output, sums, call.work.step_tokens, input) if sides else output

    def _call(self, layer: Callable[..., Any], call: Call, index: int, args: Any, kwargs: Any) -> Any:
        if self._model.training:
            seed_by(self._model.device, *call.work.key, index)
            for side in self._model.side_losses:
                # A recomputation stops once it has the tensors that it needs, and leaves records behind.
                side.forget()
        with attention.documents(call.lengths, call.decode_batch, call.shared, call.context):
            return layer(*args, **kwargs)

    def _try_compiled(self, call: Call, carrier: Carrier, index: int, args: Any, kwargs: Any) -> None:
        model, batch = self._model, call.decode_batch
        if batch:
            self._tried_on_cache.add(index)
        if not trial.runs_on(model.device):
            return

        def run(layer: Callable[..., Any], hidden: Tensor) -> Any:
            arguments = with_layer_input(hidden, args, carrier.with_own_mappings(kwargs))
            return self._call(layer, replace(call, decode_batch=batch and batch.fork()), index, *arguments)

        layer, input = self._layers[index], layer_input(args, kwargs)
        why = layer_trial.failure(layer, self.compiled[index], run, input, model.sharded, on_noise=not batch)
        if why and len(self.compiled) == len(self._layers):
            trial.warn(f"compiled layer {index}", why, "it and any like it run uncompiled")
        if why == trial.DIFFERS:
            # Its weights may only magnify rounding, so the other layers still get their trials.
            del self.compiled[index]
        elif why:
            self.compiled.clear()

    def _fits_graph(self, call: Call, args: Any, kwargs: dict[str, Any]) -> bool:
        if any(getattr(it, "blocks", None) for it in (*args, *kwargs.values())):
            return False
        if call.decode_batch:
            return compiling.takes_any_length(sum(call.lengths), args, kwargs)
        return sum(call.lengths) == self._model.budget and self.compiles_packs and not call.shared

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
