"""Opens a job's model, with the changes to its vocabulary that its adapter and its keys ask for."""

import torch

from stagerun.common.errors import JobError
from stagerun.models import wrappers
from stagerun.models.adapters.patterns import end_names
from stagerun.models.adapters.peft_folder import PeftFolder
from stagerun.models.cut.skeleton import checked_meta_model
from stagerun.models.vision import parts
from stagerun.models.weights.source import ModelSource
from stagerun.models.weights.vocabulary import BaseTensor, grow, shrink
from stagerun.spec.job import Job, Model
from stagerun.spec.key_rules import split_list
from stagerun.spec.keys.model import names_vision
from stagerun.storage.hub import Commits


def open_source(job: Job, commits: Commits | None = None, base: str | None = None) -> ModelSource:
    """`base` takes the place of the model that an adapter names."""
    keys = job.model
    source = ModelSource(keys.name, job.data.chat_template, keys.remote_code, keys.revision, commits, base)
    names_columns = any(it.images for it in job.data.sets().values())
    if wrappers.has_vision_tower(source.config) and (names_columns or _names_tower(source, keys)):
        source.use_images(job.data.image_pixels)
    elif names_columns:
        raise JobError(
            f"{source.name} reads only text. Choose a vision-language model, or remove data.images."
        )
    if source.adapter:
        _fit_to_adapter(source)
    if keys.new_tokens or keys.new_special_tokens:
        _add_tokens(source, keys)
    return source


def _names_tower(source: ModelSource, keys: Model) -> bool:
    """Whether the keys or the adapter need the vision tower, whatever the rows hold."""
    named = [*split_list(keys.unfreeze), *split_list(keys.lora.targets)]
    named += [it for it in split_list(keys.freeze) if it in parts.WORDS]
    named += source.adapter_tensors() if source.adapter else ()
    return any(map(names_vision, named))


def _fit_to_adapter(source: ModelSource) -> None:
    model = checked_meta_model(source.config, torch.float32, source.name)
    folder, tables = PeftFolder(source, model), [f"{name}.weight" for name in end_names(model) if name]
    if folder.unties:
        source.change_config("tie_word_embeddings", False)
        source.given |= dict.fromkeys(tables, BaseTensor(source, tables))
    stored = {name: tensor for name, (_, tensor) in folder.whole.items() if name in tables}
    source.given |= stored
    sizes = [tensor.shape[0] for tensor in stored.values()]
    if sizes and min(sizes) < source.config.get_text_config().vocab_size:
        # `resize_token_embeddings(len(tokenizer))` cuts a table's spare rows off.
        shrink(source, min(sizes), [name for name in tables if name not in stored])
    grow(source, max([0, *sizes, *(max(tokens) + 1 for tokens in folder.rows.values())]))


def _add_tokens(source: ModelSource, keys: Model) -> None:
    from tokenizers import AddedToken

    tokenizer, known = source.tokenizer, source.tokenizer.get_vocab()
    plain, special = split_list(keys.new_tokens), split_list(keys.new_special_tokens)
    tokenizer.add_tokens([AddedToken(it, normalized=False) for it in plain if it not in known])
    tokenizer.add_tokens([it for it in special if it not in known], special_tokens=True)
    source.new_tokens = tokenizer.convert_tokens_to_ids([*plain, *special])
    fresh = tokenizer.convert_tokens_to_ids([it for it in (*plain, *special) if it not in known])
    grow(source, max(source.new_tokens) + 1, fresh)
