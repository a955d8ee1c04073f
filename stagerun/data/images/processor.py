"""A model's own processor: the text that stands for an image, and the pixels that its tower takes."""

import contextlib
import copy
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stagerun.common.errors import JobError
from stagerun.data.images import files
from stagerun.data.images.files import BadImage, Source, Stamp
from stagerun.data.images.image import Image, Images
from stagerun.storage.data_files import ReadFailure

_SMALL_PIXELS = 256**2
# The budgets of tokens that Gemma 4 was trained with.
_SOFT_TOKENS = (70, 140, 280, 560, 1120)


class FoundImages(JobError):
    """Rows have images, and the model was opened without its processor."""


class RowImages(NamedTuple):
    images: Images = ()
    files: tuple[tuple[str, Stamp], ...] = ()
    """Those that were read or found missing, and on which the row's tokens so depend."""
    error: str | None = None


class _Form(NamedTuple):
    """What the processor makes of any image of one size."""

    text: str
    placeholders: int
    grid: tuple[int, ...]
    values: int


class Processor:
    def __init__(self, own: Any, placeholder: int, most_pixels: int | None) -> None:
        """`own` is transformers' processor. The tower's features replace the token `placeholder`."""
        self.own, self.placeholder, self.mark = own, placeholder, str(own.image_token)
        settings = own.image_processor.to_dict()
        self.changes = _bounds(settings, most_pixels) if most_pixels else {}
        """What data.image_pixels has changed in the image processor's config."""
        if self.changes:
            own.image_processor = type(own.image_processor).from_dict(settings | self.changes)
        self.digest = files.digest_of(f"{type(own.image_processor)}{own.to_json_string()}".encode())
        self._forms: dict[tuple[int, int], _Form] = {}

    def for_small_images(self) -> "Processor":
        """Some processors enlarge every image to many tiles."""
        with contextlib.suppress(JobError):
            return Processor(copy.copy(self.own), self.placeholder, _SMALL_PIXELS)
        return self

    def run(self, text: str, pictures: Sequence[Any], **options: Any) -> Any:
        return self.own(text=[text], images=[list(pictures)], add_special_tokens=False, **options)

    def expanded(self, text: str, sources: Sequence[Source]) -> tuple[str, Callable[[int], int], Images]:
        """The text with each image's tokens in it, where a place in the old text now is, and the images.

        Until `placed`, an image's length is its number of placeholders.
        """
        images, texts = zip(*map(self._opened, sources), strict=True)
        spare = [""] * text.count(self.mark)
        [whole], [found] = self.own.get_text_with_replacements([text], [*texts, *spare])
        if len(found) != len(images):
            advice = "The template leaves one out: move it to a user's message, or set data.chat_template."
            raise JobError(
                f"the row has {len(images)} images, and its rendered chat has {len(found)} of the token "
                f"{self.mark}. {advice if len(found) < len(images) else 'Remove that token from the text.'}"
            )
        growth = [(it["span"][1], len(it["replacement"]) - len(it["text"])) for it in found]
        return whole, lambda at: at + sum(more for end, more in growth if end <= at), images

    def placed(self, images: Images, tokens: np.ndarray) -> Images:
        places, ends = np.flatnonzero(tokens == self.placeholder), np.cumsum([it.length for it in images])
        if len(places) != ends[-1]:
            raise JobError("the row's text holds the token that stands for an image's pixels. Remove it.")
        firsts, lasts = places[[0, *ends[:-1]]].tolist(), places[ends - 1].tolist()
        return tuple(
            it._replace(start=first, length=last + 1 - first)
            for it, first, last in zip(images, firsts, lasts, strict=True)
        )

    def pixels(self, image: Image) -> dict[str, Any]:
        content = image.source
        if isinstance(content, str):
            try:
                content = files.bytes_of(content)
            except BadImage:
                content = b""
            if files.digest_of(content) != image.digest:
                raise ReadFailure(
                    f"The image {image.source!s} changed while the job was running. Put the original back "
                    "and run the same command to carry on, or choose another --out."
                )
        return dict(self.run(self.mark, [files.decoded(content)], return_tensors="pt"))

    def _opened(self, source: Source) -> tuple[Image, str]:
        content = files.bytes_of(source)
        picture = files.decoded(content, source)
        if picture.size not in self._forms:
            self._forms[picture.size] = self._form_of(picture)
        form = self._forms[picture.size]
        stays = isinstance(source, str) and files.is_file(source) and os.path.isabs(source)
        digest = files.digest_of(content)
        return Image(digest, 0, *form[1:], source if stays else content), form.text

    def _form_of(self, picture: Any) -> _Form:
        try:
            made = self.run(self.mark, [picture], return_text_replacement_offsets=True)
        except (ValueError, ZeroDivisionError) as error:
            size = f"{picture.width} by {picture.height} pixels"
            raise BadImage(f"the model's processor refuses an image of {size}: {error}") from None
        [[replaced]] = made["text_replacement_offsets"]
        count = int((np.asarray(made["input_ids"]) == self.placeholder).sum())
        if not count:
            raise BadImage(f"an image of {picture.width} by {picture.height} pixels gets no token.")
        grid = tuple(np.ravel(made.get("image_grid_thw", ())).astype(int).tolist())
        return _Form(replaced["replacement"], count, grid, np.asarray(made["pixel_values"]).size)


def _bounds(settings: dict[str, Any], pixels: int) -> dict[str, Any]:
    """Each family of processors has its own setting for an image's size. None is raised."""
    size = {name: it for name, it in dict(settings.get("size") or {}).items() if it}
    if "merge_size" in settings and "longest_edge" in size:
        # Despite their names, Qwen's edges are areas.
        least, most = min(size["shortest_edge"], pixels), min(size["longest_edge"], pixels)
        return {
            "size": {"shortest_edge": least, "longest_edge": most},
            "min_pixels": least,
            "max_pixels": most,
        }
    if "max_soft_tokens" in settings:
        each = (settings["patch_size"] * settings["pooling_kernel_size"]) ** 2
        fitting = max(it for it in _SOFT_TOKENS if it * each <= pixels or it == _SOFT_TOKENS[0])
        return {"max_soft_tokens": min(fitting, settings["max_soft_tokens"])}
    if "longest_edge" in size:
        # Tiles are whole, and an image is never smaller than one.
        tile = dict(settings.get("max_image_size") or {}).get("longest_edge") or 1
        edge = max(tile, math.isqrt(pixels) // tile * tile)
        return {"size": size | {"longest_edge": min(edge, size["longest_edge"])}}
    area = size.get("height", size.get("shortest_edge", 0)) * size.get("width", size.get("shortest_edge", 0))
    if area and settings.get("max_patches"):
        return {"max_patches": min(settings["max_patches"], max(1, pixels // area))}
    if not area or area > pixels or settings.get("image_grid_pinpoints"):
        raise JobError("This model's processor has no setting that data.image_pixels could lower. Remove it.")
    return {}
