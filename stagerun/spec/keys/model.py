"""The keys model.*."""

import re
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from stagerun.spec.key_rules import COMMA_LIST, FIXED, FIXED_IN_TRAINING, FREE, NOTICE, SAME_CONTENT, Section


def names_vision(pattern: str) -> bool:
    """Whether a key's pattern, or an adapter's tensor, is meant for a vision tower or its projector."""
    is_for_sound = re.search(r"audio|speech", pattern)
    return not is_for_sound and bool(re.search(r"vision|visual|image|projector|connector|merger", pattern))


class Lora(Section):
    rank: Annotated[NonNegativeInt, FIXED_IN_TRAINING] = 0
    """Freeze the model and train a LoRA adapter of this rank. 0 is off, unless --model is an adapter."""
    alpha: Annotated[PositiveInt | None, FIXED_IN_TRAINING] = None
    """LoRA's alpha. The adapter's update is scaled by alpha / rank. Default: twice the rank."""
    dropout: Annotated[float | None, NOTICE] = Field(default=None, ge=0, lt=1)
    """Dropout on the adapter's inputs. Default: 0, or the dropout of the adapter in --model."""
    targets: Annotated[str | None, FIXED_IN_TRAINING, COMMA_LIST] = None
    """Targets: names such as q_proj,v_proj, all-linear (the default), experts, all (those two), vision."""
    rslora: Annotated[bool, FIXED_IN_TRAINING] = False
    """Rank-stabilized LoRA: scale the update by alpha / sqrt(rank)."""
    dora: Annotated[bool, FIXED_IN_TRAINING] = False
    """DoRA: also train the magnitude of each row of the adapted weights."""
    merge: Annotated[bool, FREE] = False
    """Also export the whole model with the adapter merged in, to merged/."""


class Model(Section):
    name: Annotated[str, SAME_CONTENT] = ""
    """The hub name or folder (--model) of a decoder-only model, a LoRA adapter or a checkpoint."""
    revision: Annotated[str | None, SAME_CONTENT] = None
    """The branch, tag or commit of a hub model. Default: main. A run keeps the commit that it began on."""
    init: Annotated[Literal["pretrained", "random"], FIXED] = "pretrained"
    """Load the pretrained weights, or train from scratch with random weights seeded by train.seed."""
    precision: Annotated[Literal["auto", "bf16", "fp32"], NOTICE] = "auto"
    """The compute dtype. auto is bf16 if the hardware has it. Trained weights and gradient sums stay fp32."""
    export_dtype: Annotated[Literal["auto", "source", "bf16", "fp16", "fp32"], FREE] = "auto"
    """The export's dtype. auto: the source's, rounded stochastically if needed, or fp32 for tiny updates."""
    lora: Lora = Lora()
    freeze: Annotated[str | None, FIXED_IN_TRAINING, COMMA_LIST] = None
    """What to freeze, and leave out of LoRA: patterns such as layers.0-15, embeddings, head or norms."""
    unfreeze: Annotated[str | None, FIXED_IN_TRAINING, COMMA_LIST] = None
    """What to train in full alongside LoRA, or despite model.freeze: the same patterns, vision, projector."""
    new_tokens: Annotated[str | None, FIXED_IN_TRAINING, COMMA_LIST] = None
    """Tokens to add to the tokenizer. The embeddings are resized if needed, and the new rows always train."""
    new_special_tokens: Annotated[str | None, FIXED_IN_TRAINING, COMMA_LIST] = None
    """Like model.new_tokens, for special tokens such as <|im_end|>, which are left out of generated text."""
    quantize: Annotated[Literal["none", "nf4", "int8"], FIXED] = "none"
    """Lossy, for LoRA or inference. nf4: frozen weights in 4 bits (bitsandbytes). int8: 8-bit matmuls."""
    compile: Annotated[Literal["auto", "always", "never"], FREE] = "auto"
    """Compile the layers with torch.compile. auto compiles if the job is long enough to gain from it."""
    remote_code: Annotated[bool, FREE] = False
    """Allow the Python code that comes with a model to run, like trust_remote_code in transformers."""
    self_check: Annotated[bool, FREE] = True
    """false runs an architecture that cannot be checked, with no pipeline and one document at a time."""

    @property
    def trains_all(self) -> bool:
        return not (self.lora.rank or self.freeze)
