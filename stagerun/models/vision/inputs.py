"""What images add to a call of the model's forward: features, positions with several axes, and blocks."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from stagerun.common.errors import JobError
from stagerun.common.transfer import integers_on
from stagerun.data.samples import Sample
from stagerun.models import attention
from stagerun.models.vision.segments import Segment, blocks_of, placeholders
from stagerun.models.vision.tower import Tower


@dataclass(frozen=True)
class ImageRoute:
    """How an architecture takes images. The self-check finds it."""

    streams: int
    """1, and one more for each of the first layers after which features are added."""
    takes_lists: bool
    """Whether features come as a list with a tensor for each image, and not as one tensor."""
    both_ways: Literal["none", "all", "sliding"]
    """The layers in which an image's tokens all see each other."""


class _LookedUp(Exception):
    """Ends the model's forward at its embedding."""


class ImageInputs:
    def __init__(self, model: Any, route: ImageRoute, device: torch.device) -> None:
        self._model, self.route, self._device = model, route, device
        self._token: int = model.config.image_token_id
        self._rope_index = getattr(model.base_model, "get_rope_index", None)
        self.tower: Tower | None = None
        """Only the first stage's rank has it."""

    @property
    def has_axes(self) -> bool:
        """Whether positions count in time, height and width, as with Qwen's M-RoPE."""
        return self._rope_index is not None

    def streams_after(self, first_layer: int) -> int:
        """How many further streams a stage that begins with this layer must receive."""
        return self.route.streams - 1 if 0 < first_layer < self.route.streams - 1 else 0

    def offset_after(self, prompt: Sample) -> int:
        """What the rotary position of a token after the last image is ahead of its index."""
        return int(self._axes(prompt, len(prompt)).max()) + 1 - len(prompt) if self.has_axes else 0

    def positions(self, plain: Tensor, segments: Sequence[Segment]) -> Tensor:
        """With several axes, the first row stays plain, since the model finds documents by it."""
        if not (self.has_axes and segments):
            return plain[None]
        positions = plain.repeat(4, 1)
        for it in segments:
            own = self._axes(it.document, it.span.stop)[:, it.span.start : it.span.stop]
            positions[1:, it.at : it.at + len(it.span)] = own.to(self._device)
        return positions[:, None]

    def attending(self, segments: Sequence[Segment]) -> contextlib.AbstractContextManager[None]:
        own = segments if self.route.both_ways != "none" else ()
        blocks = [block for it in own for block in blocks_of(it, self._token)]
        return attention.both_ways(blocks, only_sliding=self.route.both_ways == "sliding")

    def blank(self, tokens: int) -> Tensor:
        config = self._model.config
        shape = (tokens, self.route.streams, config.get_text_config().hidden_size)
        return torch.zeros(shape, dtype=config.dtype, device=self._device)

    def features(self, ids: Tensor, segments: Sequence[Segment]) -> Tensor:
        """For the first stage: a row of streams for each token of the call."""
        assert self.tower
        places, parts, known = [], [], dict[str, Tensor]()
        for segment in segments:
            document, span = segment.document, segment.span
            for image, positions in zip(document.images, placeholders(document, self._token), strict=True):
                first, last = np.searchsorted(positions, [span.start, span.stop])
                if first == last:
                    continue
                if image.digest not in known:
                    known[image.digest] = self.tower.features(image)
                if len(known[image.digest]) != len(positions):
                    raise JobError(
                        f"Row {document.row} has {len(positions)} tokens for an image of which the tower "
                        f"makes {len(known[image.digest])}. Check the processor, and any packing function."
                    )
                places.append(segment.in_call(positions[first:last]))
                parts.append(known[image.digest][first:last])
        table, at = self._model.get_input_embeddings(), np.concatenate([np.zeros(0, int), *places])
        rows = self.blank(len(ids))
        if int((ids == self._token).sum()) > len(at):
            # A model may sample the placeholder itself. It is then a token like any other.
            rows[:, 0] = table(self._looked_up)[0].to(rows.dtype)
        return (
            rows.index_copy_(0, integers_on(self._device, at), torch.cat(parts).to(rows.dtype))
            if parts
            else rows
        )

    def arguments(self, ids: Tensor, rows: Tensor) -> dict[str, Any]:
        """For the model's forward, in the form that its tower would have given."""
        first, *further = rows[ids == self._token].unbind(1)
        pooled = [first] if self.route.takes_lists else first[None]
        output = ModelOutput(pooler_output=pooled, deepstack_features=[[it] for it in further])
        return {"mm_encoder_outputs": {"image": output}} if len(first) else {}

    def _axes(self, document: Sample, least: int) -> Tensor:
        """The model's own rule, for one document, which is padded with text to `least` tokens."""
        assert self._rope_index
        tokens = np.pad(document.tokens, (0, max(0, least - len(document)))).astype(np.int64)
        types = torch.zeros(1, len(tokens), dtype=torch.int32)
        types[0, np.concatenate(placeholders(document, self._token))] = 1
        grids = torch.tensor([it.grid for it in document.images]).view(-1, 3)
        return self._rope_index(
            torch.from_numpy(tokens)[None], mm_token_type_ids=types, image_grid_thw=grids
        )[0][:, 0]

    @cached_property
    def _looked_up(self) -> Tensor:
        """The token whose embedding the model gives a placeholder. In Gemma 4 that is the padding."""

        def stop(_: Any, args: tuple[Tensor, ...]) -> None:
            raise _LookedUp(args[0])

        ids = integers_on(self._device, np.array([[self._token]]))
        with self._model.get_input_embeddings().register_forward_pre_hook(stop):
            try:
                self._model(input_ids=ids, use_cache=False)
            except _LookedUp as found:
                ids = found.args[0]
        return ids
