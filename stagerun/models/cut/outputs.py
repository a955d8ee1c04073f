"""What the last stage makes of its hidden states: logits, losses or pooled vectors."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stagerun.common.transfer import integers_on
from stagerun.models import capture
from stagerun.models.cut.calls import Call
from stagerun.models.cut.skeleton import Skeleton
from stagerun.models.head import Head, chunk_rows, is_capped
from stagerun.models.pooling import pool
from stagerun.models.shared_prefixes import take

# In bf16 the head's rows are padded to a multiple of this. oneDNN keeps a kernel for each count of rows.
_HEAD_STEP = 16


class _Pooling(Exception):
    """Ends a model's forward at its last hidden states."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def _end_at_hidden_states(_: nn.Module, __: Any, output: Any) -> None:
    raise _Pooling(output[0])


class Outputs:
    def __init__(self, skeleton: Skeleton, head: Head, device: torch.device) -> None:
        self._skeleton, self._head, self._device = skeleton, head, device
        self.captures_head = False
        if skeleton.pooling:
            skeleton.backbone.register_forward_hook(_end_at_hidden_states)

    @property
    def chunk_rows(self) -> int:
        config = self._skeleton.model.config.get_text_config()
        return chunk_rows(config.vocab_size, self._device.type != "cpu", is_capped(config))

    def of_labels(
        self, forward: Callable[[], Tensor], without_layers: Callable[[], Tensor], call: Call, as_losses: bool
    ) -> Tensor:
        """The logits, or the loss, for each of the call's labels."""
        skeleton, head = self._skeleton, self._head
        is_padded = skeleton.dtype == torch.bfloat16 and not call.decode_batch
        spare = -len(call.predictors) % _HEAD_STEP if is_padded else 0

        def on_device(array: Any) -> Tensor:
            if call.decode_batch:
                return array
            padded = np.pad(array, [(0, spare), (0, 0)][: array.ndim])
            return integers_on(self._device, padded, torch.long if array.ndim == 1 else torch.float32)

        predictors, captured = on_device(call.predictors), call.work.watch and self.captures_head
        if as_losses and skeleton.route.chunks_head and not captured:
            output = head.losses_in_chunks(
                forward,
                without_layers,
                predictors,
                on_device(call.targets),
                self.chunk_rows,
                call.work.step_weight,
            )
        else:
            output = forward()[predictors] if captured else head.logits(forward, predictors)
            if as_losses:
                output = head.losses(output, on_device(call.targets))
        output = output[:-spare] if spare else output
        if not call.context:
            return output
        # Every rank gets all the pack's outputs, and computes the same loss of them.
        return call.context.whole(output, np.flatnonzero(call.work.inputs.labelled) - 1)

    def of_documents(self, forward: Callable[[], Tensor], call: Call) -> Tensor:
        """A pooled vector, or a classifier's logits, for each of the call's documents."""
        try:
            return forward()
        except _Pooling as last:
            return self._pooled(last.hidden[0], call)

    def _pooled(self, hidden: Tensor, call: Call) -> Tensor:
        skeleton, model, pack = self._skeleton, self._skeleton.model, call.work.inputs
        tokens, lengths = call.tokens, call.lengths[: call.documents]
        pad_token = model.config.get_text_config().pad_token_id if skeleton.classifies else None
        if call.context:
            hidden = call.context.whole(hidden)
            tokens = np.pad(pack.tokens, (0, len(hidden) - len(pack)))
        elif call.shared:
            hidden, tokens, lengths = take(hidden, 0, call.shared.spread), pack.tokens, pack.lengths
        vectors = pool(hidden, tokens, lengths, str(skeleton.pooling), pad_token)
        if not skeleton.classifies:
            return vectors
        with capture.watching(call.work.watch and replace(call.work.watch, lengths=None)):
            return model.score(vectors.to(model.score.weight.dtype)).float()
