"""Runs the model's own vision tower and projector, on one image at a time."""

import inspect
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from stagerun.data.images.image import Image
from stagerun.data.images.processor import Processor
from stagerun.models.vision.feature_cache import FeatureCache
from stagerun.models.vision.parts import vision_modules

# An image's pixels can take 50 MB.
_IMAGES_AHEAD = 3


def encoded(model: Any, pixels: dict[str, Any], device: torch.device) -> Any:
    """The output of the model's `get_image_features`. `pixels` is what its processor gives."""
    encode = model.base_model.get_image_features
    taken = {name: it for name, it in pixels.items() if name in inspect.signature(encode).parameters}
    inputs = {name: it.to(device) if isinstance(it, Tensor) else it for name, it in taken.items()}
    inputs["pixel_values"] = inputs["pixel_values"].to(model.config.dtype or torch.float32)
    return encode(**inputs, return_dict=True)


def by_token(output: Any) -> Tensor:
    """Tokens by streams by width. Qwen3-VL has a further stream for each of its first layers."""
    streams = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    return torch.stack([torch.cat([it.reshape(-1, it.shape[-1]) for it in parts]) for parts in streams], 1)


class Tower:
    """Images never share a call, so that none's features depend on its neighbours, even by rounding."""

    def __init__(self, model: Any, processor: Processor, cache: FeatureCache, device: torch.device) -> None:
        self._model, self._processor, self._cache, self._device = model, processor, cache, device
        self._modules = list(map(model.get_submodule, vision_modules(model)))
        self._decoder = ThreadPoolExecutor(1, thread_name_prefix="images")
        self._coming: dict[str, Image] = {}
        self._decoding: dict[str, Future[dict[str, Any]]] = {}

    @property
    def trained(self) -> list[Tensor]:
        return [it for module in self._modules for it in module.parameters() if it.requires_grad]

    def expect(self, images: Iterable[Image]) -> None:
        """Has a thread decode these, a few ahead of their use."""
        self._coming |= {it.digest: it for it in images if not self._cache.has(it.digest)}
        self._decode_ahead()

    def features(self, image: Image) -> Tensor:
        if self.trained:
            return by_token(encoded(self._model, self._pixels(image), self._device))
        if (features := self._cache.get(image.digest)) is None:
            for module in (it for it in self._modules if it.training):
                module.eval()
            with torch.no_grad():
                features = by_token(encoded(self._model, self._pixels(image), self._device))
            self._cache.put(image.digest, features)
        return features.to(self._device)

    def _pixels(self, image: Image) -> dict[str, Any]:
        self._coming.pop(image.digest, None)
        # Those before it were not needed after all, since a cache had them.
        while self._decoding and next(iter(self._decoding)) != image.digest:
            self._decoding.pop(next(iter(self._decoding))).cancel()
        own = self._decoding.pop(image.digest, None) or self._decoder.submit(self._processor.pixels, image)
        self._decode_ahead()
        return own.result()

    def _decode_ahead(self) -> None:
        while self._coming and len(self._decoding) < _IMAGES_AHEAD:
            image = self._coming.pop(next(iter(self._coming)))
            if image.digest not in self._decoding and not self._cache.has(image.digest):
                self._decoding[image.digest] = self._decoder.submit(self._processor.pixels, image)
