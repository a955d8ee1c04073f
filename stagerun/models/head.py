"""Runs a language model's head on the positions that need it, and fuses it with the loss.

Many models scale or cap their logits after the head. So the logits always come out of the model's own
forward, and a hook chooses what the head gets.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stagerun.models.kernels import weight_gradients
from stagerun.models.kernels.cross_entropy import token_losses
from stagerun.models.shared_prefixes import take

Forward = Callable[[], Tensor]
"""Runs the model's forward, and returns its logits."""

# The logits in one chunk. Smaller chunks would read the weights, and add to their gradient, more often.
_CPU_CHUNK_VALUES, _GPU_CHUNK_VALUES = 2**25, 2**27
_ROW_STEP = 128
_CAP_FIELDS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


def is_capped(text_config: Any) -> bool:
    """With a soft-cap, five tensors of a chunk's size are alive at once, where a plain head has three."""
    return any(getattr(text_config, name, None) for name in _CAP_FIELDS)


def chunk_rows(vocabulary: int, on_gpu: bool, capped: bool) -> int:
    # A GPU keeps its large chunks, since with smaller ones its matmuls would be bound by memory bandwidth.
    values = _GPU_CHUNK_VALUES if on_gpu else _CPU_CHUNK_VALUES // (2 if capped else 1)
    return max(1, values // vocabulary // _ROW_STEP) * _ROW_STEP


def likeliest(logprobs: Tensor, count: int) -> Tensor:
    """For each row, that many tokens, each as its id and its log-probability. fp32 holds any id exactly."""
    values, ids = logprobs.topk(min(count, logprobs.shape[1]))
    return torch.stack([ids.float(), values.clamp(min=torch.finfo(torch.float32).min)], 2)


class TokenScores(NamedTuple):
    """What `Head.losses` gives, on the host."""

    logprobs: np.ndarray
    is_greedy: np.ndarray
    top: np.ndarray
    """As `likeliest` gives them."""

    @classmethod
    def of(cls, output: np.ndarray) -> "TokenScores":
        if output.ndim == 1:
            output = np.column_stack([output, np.zeros_like(output)])
        top = output[:, 2:].reshape(len(output), output.shape[1] // 2 - 1, 2)
        return cls(-output[:, 0], output[:, 1] > 0, top)


class Head:
    def __init__(self, module: nn.Module | None) -> None:
        """`module` is None if the model has no separate head module. It then computes every position."""
        self.module = module
        self.compiles_loss = False
        self.temperature = 1.0
        """The logits are divided by this before the loss."""
        self.recomputes = False
        """Set if the task's loss is no plain sum of token losses. Chunks then run again in backward."""
        self.top_logprobs: int | None = None
        """If set, `losses` also gives so many of the likeliest tokens. `TokenScores` reads that."""
        self.objective: Callable[[Tensor, Tensor], Tensor] | None = None
        """If set, it takes the place of `losses`. See `BuiltinTask.objective`."""
        self._choose: Callable[[Tensor], Tensor] | None = None
        if module is not None:
            module.register_forward_pre_hook(self._replace_input)

    def logits(self, forward: Forward, predictors: Tensor) -> Tensor:
        with self._choosing(lambda hidden: take(hidden, -2, predictors)):
            logits = forward()
            return logits if self._choose is None else logits[predictors]

    def logits_from(self, hidden: Tensor, without_layers: Forward) -> Tensor:
        with self._choosing(lambda _: hidden):
            return without_layers()

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.objective:
            return self.objective(logits, targets)
        if self.top_logprobs is None:
            return token_losses(logits, targets, self.compiles_loss, self.temperature)
        columns = [(logits.gather(1, targets[:, None]) == logits.amax(1, True)).float()]
        if self.top_logprobs:
            columns.append(
                likeliest(logits.log_softmax(1, dtype=torch.float32), self.top_logprobs).flatten(1)
            )
        return torch.cat([token_losses(logits, targets, self.compiles_loss)[:, None], *columns], 1)

    def losses_in_chunks(
        self,
        forward: Forward,
        without_layers: Forward,
        predictors: Tensor,
        targets: Tensor,
        rows: int,
        step_weight: float,
    ) -> Tensor:
        """Each target's loss. Unless it `recomputes`, the caller must minimise their sum over `step_weight`.

        The last chunk stays in the graph. The others free their logits at once.
        """
        cut = max(0, len(predictors) - 1) // rows * rows
        if self.recomputes and cut:
            cut = len(predictors) - rows
        if not cut:
            return self.losses(self.logits(forward, predictors), targets)
        kept: list[Tensor] = []

        def keep_all_but_last(hidden: Tensor) -> Tensor:
            early, last = take(hidden, -2, predictors).split([cut, len(predictors) - cut], -2)
            kept.append(early)
            return last

        with self._choosing(keep_all_but_last):
            last_losses = self.losses(forward(), targets[cut:])
        early_losses = self._with_backward(kept[0], targets[:cut], without_layers, rows, step_weight)
        return torch.cat([early_losses, last_losses])

    def _with_backward(
        self, hidden: Tensor, targets: Tensor, without_layers: Forward, rows: int, step_weight: float
    ) -> Tensor:
        assert self.module
        weights = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        if weights and torch.is_grad_enabled():
            # Needed if only the head trains: a fast linear adds to the step's sums only for such an input.
            hidden = hidden.requires_grad_()
        run = functools.partial(self._in_chunks, hidden.detach(), targets, without_layers, rows)
        if not hidden.requires_grad:
            return run(None)[0]
        if self.recomputes:
            with torch.no_grad():
                losses = run(None)[0]
            return _KnownGradients.apply(losses, lambda scales: _at_once(run, scales), hidden, *weights)
        losses, known = run(torch.full([len(targets)], 1 / step_weight, device=targets.device))
        given = [
            (it, gradient)
            for it, gradient in zip([hidden, *weights], known, strict=True)
            if gradient is not None
        ]
        gradients = [gradient for _, gradient in given]
        return _KnownGradients.apply(losses, lambda _: gradients, *(it for it, _ in given))

    def _in_chunks(
        self, hidden: Tensor, targets: Tensor, without_layers: Forward, rows: int, scales: Tensor | None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The losses and, given their gradients in `scales`, the gradients of `hidden` and the weights."""
        assert self.module
        weights = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        losses, to_hidden = [], []
        sums: dict[Tensor, Tensor] = {}
        for start in range(0, len(targets), rows):
            span = slice(start, start + rows)
            chunk = hidden[..., span, :].requires_grad_(scales is not None)
            found = self.losses(self.logits_from(chunk, without_layers), targets[span])
            losses.append(found.detach())
            if scales is None:
                continue
            # An objective's further columns are metrics.
            found = found[:, 0] if found.ndim > scales.ndim else found
            gradients = torch.autograd.grad(found, [chunk, *weights], scales[span], allow_unused=True)
            to_hidden.append(gradients[0])
            # A head that adds straight into the step's sums gives no gradient here. One under FSDP does.
            for weight, gradient in zip(weights, gradients[1:], strict=True):
                if gradient is not None:
                    sums[weight] = sums[weight].add_(gradient) if weight in sums else gradient.float()
            del gradients
        if scales is None:
            return torch.cat(losses), []
        to_weights = [sums[it].to(it.dtype) if it in sums else None for it in weights]
        return torch.cat(losses), [torch.cat(to_hidden, -2), *to_weights]

    @contextlib.contextmanager
    def _choosing(self, choose: Callable[[Tensor], Tensor]) -> Iterator[None]:
        self._choose = choose
        try:
            yield
        finally:
            self._choose = None

    def _replace_input(self, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        choose, self._choose = self._choose, None
        return None if choose is None else (choose(args[0]), *args[1:])


def _at_once(run: Callable[[Tensor], Any], scales: Tensor) -> list[Tensor | None]:
    """Runs without deferring weight gradients, since a deferred one would keep its chunk's logits."""
    with torch.enable_grad(), weight_gradients.not_deferring():
        return run(scales)[1]


class _KnownGradients(torch.autograd.Function):
    """Attaches losses to the graph, with a function that returns their sources' gradients."""

    @staticmethod
    def forward(
        ctx: Any, losses: Tensor, gradients: Callable[[Tensor], list[Any]], *sources: Tensor
    ) -> Tensor:
        ctx.gradients = gradients
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, scales: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, *gradients(scales)
