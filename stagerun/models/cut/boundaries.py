"""What crosses from one stage to the next: the hidden states, any carried tensors, and image features."""

from dataclasses import dataclass, field

import torch

from stagerun.models.cut.carried import TokenForm
from stagerun.models.cut.skeleton import Skeleton
from stagerun.models.vision.inputs import ImageInputs


@dataclass
class Boundaries:
    """A boundary is known by the first layer after it."""

    skeleton: Skeleton
    images: ImageInputs | None
    carried_forms: dict[int, TokenForm] = field(default_factory=dict)
    """Keyed by index in `route.carried`. A stage learns the forms of its own when it first runs."""

    def carried(self, layer: int) -> list[int]:
        """The indices in `route.carried` of what crosses."""
        carried = self.skeleton.route.carried if layer else ()
        return [number for number, it in enumerate(carried) if it.crosses(layer)]

    def image_streams(self, layer: int) -> int:
        """How many streams of image features cross."""
        return self.images.streams_after(layer) if self.images and layer < len(self.skeleton.layers) else 0

    def has_more_than_hidden_states(self, layer: int) -> bool:
        return bool(self.carried(layer) or self.image_streams(layer))

    def forms(self, layer: int) -> list[TokenForm]:
        skeleton = self.skeleton
        like = skeleton.hidden.movedim(skeleton.token_axis, 0)
        hidden = TokenForm(like.shape[1:], torch.float32 if skeleton.route.fp32_stream else like.dtype)
        forms = [hidden, *(self.carried_forms[number] for number in self.carried(layer))]
        streams = self.image_streams(layer)
        return [*forms, TokenForm((streams, like.shape[-1]), skeleton.dtype)] if streams else forms
