"""The keys model.*."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from stagerun.spec.key_rules import COMMA_LIST, FIXED, FIXED_IN_TRAINING, FREE, NOTICE, SAME_CONTENT, Section


class Lora(Section):
    rank: Annotated[NonNegativeInt, FIXED_IN_TRAINING] = 0
    """Train a LoRA adapter of this rank on the frozen model. 0 is off, unless --model is an adapter."""
    alpha: Annotated[PositiveInt | None, FIXED_IN_TRAINING] = None
    """The adapter's update is scaled by alpha over rank. Default: twice the rank."""
    dropout: Annotated[float | None, NOTICE] = Field(default=None, ge=0, lt=1)
    """On the adapter's inputs. Default: 0, or that of the adapter in --model."""
    targets: Annotated[str | None, FIXED_IN_TRAINING, COMMA_LIST] = None
    """Such as q_proj,v_proj. Default: all-linear. experts means stacked experts, and all both."""
    rslora: Annotated[bool, FIXED_IN_TRAINING] = False
    """Scale by alpha over the square root of the rank (rank-stabilized LoRA)."""
    dora: Annotated[bool, FIXED_IN_TRAINING] = False
    """Also train the length of each row of the adapted weights (DoRA)."""
    merge: Annotated[bool, FREE] = False
    """Also export the model with the adapter merged in, to merged/."""


class Model(Section):
    name: Annotated[str, SAME_CONTENT] = ""
    """Hub name or folder of a decoder-only model or of a LoRA adapter, or a checkpoint (--model)."""
    revision: Annotated[str | None, SAME_CONTENT] = None
    """The branch, tag or commit of a hub model. Default: main. A run keeps the commit it began on."""
    init: Annotated[Literal["pretrained", "random"], FIXED] = "pretrained"
    """Load the model's weights, or draw new ones from train.seed."""
    precision: Annotated[Literal["auto", "bf16", "fp32"], NOTICE] = "auto"
    """auto is bf16 where the hardware has it. Trained weights and gradient sums are always fp32."""
    export_dtype: Annotated[Literal["auto", "source", "bf16", "fp16", "fp32"], FREE] = "auto"
    """auto keeps what was learnt: the source's dtype, rounded stochastically where need be, or else fp32."""
    lora: Lora = Lora()
    freeze: Annotated[str | None, FIXED_IN_TRAINING, COMMA_LIST] = None
    """What does not train, and gets no adapter: patterns such as layers.0-15, or embeddings, head, norms."""
    unfreeze: Annotated[str | None, FIXED_IN_TRAINING, COMMA_LIST] = None
    """What trains in full beside LoRA, or in spite of model.freeze. It takes the same patterns."""
    new_tokens: Annotated[str | None, FIXED_IN_TRAINING, COMMA_LIST] = None
    """Tokens to add to the tokenizer. The embeddings grow if need be, and these tokens' rows always train."""
    new_special_tokens: Annotated[str | None, FIXED_IN_TRAINING, COMMA_LIST] = None
    """The same for control tokens, such as <|im_end|>, which are left out of a generated text."""
    quantize: Annotated[Literal["none", "nf4"], FIXED] = "none"
    """nf4 holds frozen linear layers and experts in 4 bits, for LoRA or inference. It needs bitsandbytes."""
    compile: Annotated[Literal["auto", "always", "never"], FREE] = "auto"
    """Run the layers through torch.compile. auto does where the job is long enough to gain by it."""
    remote_code: Annotated[bool, FREE] = False
    """Allow the Python code that comes with a model to run."""
    self_check: Annotated[bool, FREE] = True
    """false runs an architecture that cannot be checked: uncut, and a document at a time."""

    @property
    def trains_all(self) -> bool:
        return not (self.lora.rank or self.freeze)
