"""A whole model with no weights, and what can be learned from it about where to cut."""

import contextlib
import copy
import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stagerun.common.errors import JobError
from stagerun.models import attention, classifier, latent_attention, mixers, rotary, wrappers
from stagerun.models.cut.carried import Carried
from stagerun.models.families.base import family_of
from stagerun.models.seeds import seed_by
from stagerun.models.vision.inputs import ImageRoute
from stagerun.models.vision.parts import vision_modules

# The token axis is found by its length, which no other axis is likely to have.
_TRACED_TOKENS = 7

# Building an encoder as a language model logs advice to make it causal. That would spoil its
# embeddings, and jobs that predict tokens refuse encoders anyway.
for _handler in logging.getLogger("transformers").handlers:
    _handler.addFilter(lambda record: "is_decoder=True" not in record.getMessage())


@dataclass(frozen=True)
class Route:
    """How an architecture must be run. The self-check finds it."""

    attention: str | None = attention.NAME
    """The attention implementation. With any but ours, documents run one at a time."""
    layer_outputs: int = 0
    """The length of the tuple that a layer returns, or 0 for a bare tensor."""
    fp32_stream: bool = False
    """Whether the hidden state is fp32 between layers, whatever the model's precision."""
    unused: frozenset[str] = frozenset()
    why_no_cache: str | None = "it was not checked"
    """None if generation can keep keys and values in our cache."""
    caches_latents: bool = False
    """Whether that cache holds the latents of multi-head latent attention. See latent_attention.py."""
    chunks_head: bool = False
    """Whether the head can run in chunks: a position's logits depend only on its own input."""
    shares_prefixes: bool = False
    """Whether a prefix that documents have in common is computed only once."""
    mixers: bool = False
    """Whether convolutions and recurrences get each document separately. See mixers.py."""
    carried: tuple[Carried, ...] = ()
    towers: frozenset[str] = frozenset()
    """The unused modules, such as a vision tower, that no stage loads."""
    images: ImageRoute | None = None

    @property
    def packed(self) -> bool:
        return self.attention == attention.NAME


class Reached(Exception):
    """Ends a model's forward early, carrying the input of the layer that it reached."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def layer_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


def with_layer_input(hidden: Tensor, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})


def stand_in(like: Tensor, device: torch.device | str) -> Tensor:
    """A tensor that takes no memory. It is NaN, so that any result that reads it is visibly wrong."""
    value = torch.nan if like.is_floating_point() else 0
    tensor = torch.full((), value, dtype=like.dtype, device=device).expand(like.shape)
    # transformers' initialisers leave such a tensor alone.
    vars(tensor)["_is_hf_initialized"] = True
    return tensor


def drop_tensor(module: nn.Module, leaf: str, device: torch.device | str) -> None:
    """Replaces a parameter or a buffer with a stand-in, which no state dict lists."""
    like = getattr(module, leaf)
    delattr(module, leaf)
    setattr(module, leaf, stand_in(like, device))


def model_inputs(tokens: Tensor, positions: Tensor | None = None) -> dict[str, Any]:
    """Only a pack needs positions. A single document gets the model's own."""
    if positions is None:
        return {"input_ids": tokens, "use_cache": False}
    # With a mask of ones, transformers looks for no packs, and gives our attention the rule for one document.
    mask = torch.ones_like(tokens)
    return {"input_ids": tokens, "position_ids": positions, "attention_mask": mask, "use_cache": False}


def initialize(module: nn.Module, seed: int, name: str = "", owner: Any = None) -> None:
    """Runs the model's own initialisation on the tensors that have memory, seeded by module name."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    for child_name, child in module.named_children():
        initialize(child, seed, f"{name}.{child_name}", owner)
    if not all(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
        seed_by(torch.device("cpu"), seed, name)
        with torch.no_grad():
            owner._init_weights(module)
            family_of(owner.config).initialize(module)


def is_remote(model_or_config: Any) -> bool:
    return type(model_or_config).__module__.startswith("transformers_modules.")


def plain_model(config: Any, dtype: torch.dtype, **options: Any) -> Any:
    config = copy.deepcopy(config)
    with family_of(config).building(config):
        if classifier.wants_head(config):
            return classifier.model_class(config)._from_config(config, dtype=dtype, **options)
        # A config with remote code exists only if the job has allowed that code.
        return wrappers.auto_class(config).from_config(
            config, dtype=dtype, trust_remote_code=is_remote(config), **options
        )


def meta_model(config: Any, dtype: torch.dtype, **options: Any) -> Any:
    with torch.device("meta"):
        return plain_model(config, dtype, **options)


def checked_meta_model(config: Any, dtype: torch.dtype, name: str) -> Any:
    """Like `meta_model`, but a model that cannot be built is reported as the job's error."""
    try:
        model = meta_model(config, dtype)
        find_layers(model)
    except Exception as error:
        raise JobError(f"Cannot build {name}, a {config.model_type} model: {error!r}.") from None
    return model


def in_fp32(model: Any, dtype: torch.dtype, name: str) -> bool:
    """Whether transformers keeps this tensor in fp32, in a model of that dtype."""
    return any(part in name for part in model._get_dtype_plan(dtype))


def find_layers(model: Any) -> tuple[str, nn.ModuleList]:
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    lists = [found for found in lists if not wrappers.TOWER.search(found[0])] or lists
    if not lists:
        raise LookupError("it has no list of layers")
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    return max(
        lists, key=lambda found: (len(found[1]) == depth, sum(p.numel() for p in found[1].parameters()))
    )


class Skeleton:
    def __init__(self, config: Any, dtype: torch.dtype, route: Route, pooling: str | None = None) -> None:
        """With `pooling`, the model ends at its last hidden states, or at a classifier's head."""
        self.pooling = pooling
        self.dtype = dtype
        self.route = route
        self.model = meta_model(config, dtype, attn_implementation=route.attention)
        self.layers_name, self.layers = find_layers(self.model)
        self.vision = vision_modules(self.model)
        """The outermost modules of the tower and the projector, which run on the first stage."""
        of_vision = {it for name in self.vision for it in self.model.get_submodule(name).modules()}
        for tower in (it for it in of_vision if isinstance(it, PreTrainedModel)):
            # Our attention is for the text model's packs.
            tower.config._attn_implementation = "sdpa" if tower._supports_sdpa else "eager"
        self._refuse_shared_layers()
        family_of(config).make_sparse(self.model)
        if route.packed:
            family_of(config).make_packed(self.model)
        if route.mixers:
            mixers.keep_documents_apart(self.layers)
        if route.caches_latents:
            latent_attention.absorb(self.layers, attention.current_decode_batch)
        self.classifies = classifier.wants_head(config)
        if pooling and not self.classifies:
            self._drop_head(of_vision)
        self._compute_buffers()
        rotary.scale_by_document(self.model)
        self.entry_modules, self.hidden = self._trace_entry()
        self.entry_modules |= of_vision
        if _TRACED_TOKENS not in self.hidden.shape:
            raise LookupError("its layers get other tokens than it was given")
        self.token_axis = list(self.hidden.shape).index(_TRACED_TOKENS)

    def is_in_layer(self, name: str) -> bool:
        return name.startswith(f"{self.layers_name}.")

    @property
    def backbone(self) -> nn.Module:
        """The innermost PreTrainedModel around the layers, which returns the last hidden states."""
        parts = self.layers_name.split(".")
        around = [self.model.get_submodule(".".join(parts[:end])) for end in range(len(parts) - 1, 0, -1)]
        if not (inner := [module for module in around if isinstance(module, PreTrainedModel)]):
            raise JobError(
                f"This {self.model.config.model_type} model has no part that gives its hidden states."
            )
        return inner[0]

    def end_uses(self) -> list[tuple[nn.Module, str, nn.Parameter, bool]]:
        """Each parameter outside the layers: its module, its name, and whether it is used before them."""
        return [
            (module, leaf, parameter, module in self.entry_modules)
            for name, module in self.model.named_modules()
            if not self.is_in_layer(name)
            for leaf, parameter in module.named_parameters(recurse=False)
        ]

    def drop_towers(self, device: torch.device, is_first: bool) -> None:
        for name in [*self.route.towers, *([] if is_first else self.vision)]:
            for module in self.model.get_submodule(name.removesuffix(".")).modules():
                for leaf, _ in [
                    *module.named_parameters(recurse=False),
                    *module.named_buffers(recurse=False),
                ]:
                    drop_tensor(module, leaf, device)

    def _drop_head(self, of_vision: set[nn.Module]) -> None:
        kept = {*of_vision, *self.backbone.modules(), *self.model.get_input_embeddings().modules()}
        for module in set(self.model.modules()) - kept:
            for leaf, _ in list(module.named_parameters(recurse=False)):
                drop_tensor(module, leaf, "cpu")

    def _refuse_shared_layers(self) -> None:
        if sum(len(list(layer.parameters())) for layer in self.layers) > len(list(self.layers.parameters())):
            raise LookupError("its layers share weights")

    def _compute_buffers(self) -> None:
        """Computes the buffers that checkpoints leave out, such as the rotary frequencies."""
        for name, buffer in list(self.model.named_non_persistent_buffers()):
            owner, _, leaf = name.rpartition(".")
            if buffer.is_meta:
                setattr(self.model.get_submodule(owner), leaf, torch.zeros_like(buffer, device="cpu"))
        initialize(self.model, 0)

    def _trace_entry(self) -> tuple[set[nn.Module], Tensor]:
        """The modules that run before the first layer, and that layer's input."""
        called: set[nn.Module] = set()

        def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if module is self.layers[0]:
                raise Reached(layer_input(args, kwargs))
            called.add(module)

        tensors = self.model.state_dict().items()
        stand_ins = {name: stand_in(tensor, "cpu") for name, tensor in tensors if not self.is_in_layer(name)}
        tokens = torch.arange(_TRACED_TOKENS)[None]
        with contextlib.ExitStack() as hooks, attention.documents((_TRACED_TOKENS,)), torch.no_grad():
            for module in self.model.modules():
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            try:
                inputs = model_inputs(tokens, tokens if self.route.packed else None)
                torch.func.functional_call(self.model.eval(), stand_ins, (), inputs, tie_weights=False)
            except Reached as reached:
                return called, reached.hidden
        raise LookupError("its forward never calls its first layer")
