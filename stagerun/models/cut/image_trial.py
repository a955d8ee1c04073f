"""For the self-check: documents with images, and what a small plain model and its stages make of them."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagerun.data.images.files import decoded
from stagerun.data.images.processor import Processor
from stagerun.data.samples import Sample, join
from stagerun.models.cut.rank_model import Work
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.kv_cache import BatchLayout, DecodeBatch, KVCache, PromptChunk, blocks_for
from stagerun.models.vision.feature_cache import FeatureCache
from stagerun.models.vision.inputs import ImageRoute
from stagerun.models.vision.parts import vision_modules
from stagerun.models.vision.segments import Segment
from stagerun.models.vision.tower import Tower, by_token, encoded

_SIZES = ((84, 140), (168, 112))
_CPU = torch.device("cpu")


class ImageTrial:
    def __init__(self, model: Any, processor: Processor) -> None:
        self._model, self._processor = model, processor.for_small_images()
        self._cache, mark = FeatureCache(), processor.mark
        first, second = (_noise(*size) for size in _SIZES)
        rows = [(f"a b {mark} c d e {mark} f g h", [first, second]), (f"a b {mark} i j k l", [first])]
        documents, logits = zip(*(self._document(*row) for row in rows), strict=True)
        self._documents, self.pack, self.logits = documents, join(documents), torch.cat(logits)
        prefixes = tuple(f"{name}." for name in vision_modules(model))
        self.modules = {f"{name}." for name, _ in model.named_modules() if f"{name}.".startswith(prefixes)}

    def routes(self) -> Iterator[ImageRoute]:
        output = encoded(self._model, self._processor.pixels(self.pack.images[0]), _CPU)
        form = by_token(output).shape[1], not isinstance(output.pooler_output, Tensor)
        yield from (ImageRoute(*form, "none"), ImageRoute(*form, "all"), ImageRoute(*form, "sliding"))

    def logits_of(self, stage: TransformersRankModel) -> Iterator[Tensor]:
        """Packed, and through the cache if the route has one. `stage` has all the stages."""
        assert stage.images
        stage.images.tower = Tower(stage.model, self._processor, self._cache, _CPU)
        stage.requires_grad_(False)
        output: Any = ()
        for index in stage.stages:
            output = stage(index, Work(self.pack), *output)
        yield output
        if not stage.skeleton.route.why_no_cache:
            yield torch.cat([it for document in self._documents for it in _through_cache(stage, document)])

    def _document(self, text: str, files: list[bytes]) -> tuple[Sample, Tensor]:
        """The real tokenizer's ids are beyond the small model's vocabulary, so others take their place."""
        processor = self._processor
        inputs = processor.run(text, list(map(decoded, files)), return_tensors="pt")
        real = inputs["input_ids"][0].numpy()
        tokens = np.where(real == processor.placeholder, self._model.config.image_token_id, 10 + real % 80)
        logits = self._model(
            **dict(inputs) | {"input_ids": torch.from_numpy(tokens)[None]}, use_cache=False
        ).logits
        images = processor.placed(processor.expanded(text, files)[2], real)
        return Sample(tokens, np.arange(len(tokens)) > 0, 0, images=images), logits[0, :-1]


def _through_cache(stage: TransformersRankModel, document: Sample) -> Iterator[Tensor]:
    """In pieces that end at each image, and then a token at a time."""
    assert stage.images
    length, blocks = len(document), blocks_for(len(document))
    caches = [KVCache(1, length, blocks, _CPU) for _ in stage.stages]
    for cache in caches:
        cache.assign(np.array([(0, index, index + 1) for index in range(blocks)]))
        cache.position_offsets[0] = stage.images.offset_after(document)
    start, last = 0, document.images[-1].end
    for end in [*(it.end for it in document.images[:-1]), *range(last, length)]:
        layout = BatchLayout(
            [PromptChunk(0, start, end - start, length)], document.tokens[start:end], np.arange(end - start)
        )
        segments = [Segment(document, range(start, end), 0, 0)] if start < last else []
        output: Any = ()
        for index, cache in enumerate(caches):
            output = stage(index, Work(DecodeBatch(cache, layout, None, segments)), *output)
        start = end
        yield output


def _noise(height: int, width: int) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(np.random.RandomState(height).randint(0, 256, (height, width, 3), np.uint8)).save(
        file, "PNG"
    )
    return file.getvalue()
