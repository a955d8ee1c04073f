"""Opens an image-text model's processor, and exports what a job has changed in it."""

from pathlib import Path
from typing import Any

from transformers import AutoProcessor

from stagerun.common.errors import JobError
from stagerun.data.images.processor import Processor
from stagerun.models.weights.export.copying import editing
from stagerun.models.weights.files import reading
from stagerun.storage.hub import Repo

WHOLE, FOR_IMAGES = FILES = "processor_config.json", "preprocessor_config.json"


def open_processor(repo: Repo, config: Any, remote_code: bool, most_pixels: int | None) -> Processor:
    if not any(map(repo.find, FILES)):
        raise repo.lacks("processor files, which images need", "Add them with processor.save_pretrained.")
    with reading("the processor", repo):
        try:
            own = AutoProcessor.from_pretrained(
                repo.location(), trust_remote_code=remote_code, **repo.options
            )
        except (ImportError, ValueError) as error:
            if "torchvision" not in str(error).lower():
                raise
            raise JobError(
                f"The processor of this {config.model_type} model needs torchvision. Install the release "
                "that matches your torch, as with `pip install 'stagerun[images]'`."
            ) from None
    if not (getattr(own, "image_token", None) and getattr(config, "image_token_id", None) is not None):
        raise JobError(
            f"This {config.model_type} model cannot run with images: it has no token that stands for one. "
            "Choose one that docs/reference/architectures.md lists for them."
        )
    return Processor(own, config.image_token_id, most_pixels)


def save_changes(processor: Processor, folder: Path) -> None:
    """So that other tools size images as training did. Older models have a file for each part."""
    if processor.changes and (folder / FOR_IMAGES).exists():
        with editing(folder / FOR_IMAGES) as config:
            config |= processor.changes
    if processor.changes and (folder / WHOLE).exists():
        with editing(folder / WHOLE) as config:
            config.get("image_processor", {}).update(processor.changes)
