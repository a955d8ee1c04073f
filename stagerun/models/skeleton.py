"""A whole model with no weights, and what can be learned from it about where to cut."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from stagerun.errors import JobError
from stagerun.models import attention, rotary
from stagerun.models.seeds import seed_by
from stagerun.models.source import Source


class Reached(Exception):
    """Ends a model's forward early, carrying the input of the layer that it reached."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def layer_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


def stand_in(like: Tensor, device: torch.device | str) -> Tensor:
    """Takes no memory. It is NaN so that a result which depends on it cannot pass for right."""
    value = torch.nan if like.is_floating_point() else 0
    tensor = torch.full((), value, dtype=like.dtype, device=device).expand(like.shape)
    # transformers' initialisers leave such a tensor alone.
    vars(tensor)["_is_hf_initialized"] = True
    return tensor


def model_inputs(tokens: Tensor, positions: Tensor) -> dict[str, Any]:
    # With a mask of ones, transformers looks for no packs, and gives our attention the rule for one document.
    mask = torch.ones_like(tokens)
    return {"input_ids": tokens, "position_ids": positions, "attention_mask": mask, "use_cache": False}


@contextlib.contextmanager
def refusing(source: Source) -> Iterator[None]:
    """For trial runs, in which an exception means that the architecture is one we cannot pack or cut."""
    try:
        yield
    except (JobError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise JobError(
            f"{source.name} is a {source.config.model_type} model, which cannot run packed in a pipeline "
            f"({type(error).__name__}: {error}). docs/models.md lists the families that can."
        ) from error


def initialize(module: nn.Module, seed: int, name: str = "", owner: Any = None) -> None:
    """Runs the model's own initialisation on the tensors that have memory, seeded by module name."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    for child_name, child in module.named_children():
        initialize(child, seed, f"{name}.{child_name}", owner)
    if not all(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
        seed_by(torch.device("cpu"), seed, name)
        with torch.no_grad():
            owner._init_weights(module)


def meta_model(source: Source, dtype: torch.dtype, **options: Any) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(copy.deepcopy(source.config), dtype=dtype, **options)


class Skeleton:
    def __init__(self, source: Source, dtype: torch.dtype) -> None:
        self.source = source
        self.dtype = dtype
        with refusing(source):
            self.model = meta_model(source, dtype, attn_implementation=attention.NAME)
            self.layers_name, self.layers = self._find_layers()
            self._compute_buffers()
            rotary.scale_by_document(self.model)
            self.entry_modules, self.hidden = self._trace_entry()

    def is_in_layer(self, name: str) -> bool:
        return name.startswith(f"{self.layers_name}.")

    def _find_layers(self) -> tuple[str, nn.ModuleList]:
        depth = self.source.config.get_text_config().num_hidden_layers
        lists = [
            (n, m) for n, m in self.model.named_modules() if isinstance(m, nn.ModuleList) and len(m) == depth
        ]
        if not lists:
            raise LookupError("it has no single list of layers")
        return max(lists, key=lambda found: sum(parameter.numel() for parameter in found[1].parameters()))

    def _compute_buffers(self) -> None:
        """No checkpoint holds buffers such as the rotary frequencies."""
        for name, buffer in list(self.model.named_non_persistent_buffers()):
            owner, _, leaf = name.rpartition(".")
            setattr(self.model.get_submodule(owner), leaf, torch.zeros_like(buffer, device="cpu"))
        initialize(self.model, 0)

    def _trace_entry(self) -> tuple[set[nn.Module], Tensor]:
        """The modules that run before the first layer, and what that layer gets for one token."""
        called: set[nn.Module] = set()

        def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if module is self.layers[0]:
                raise Reached(layer_input(args, kwargs))
            called.add(module)

        tensors = self.model.state_dict().items()
        stand_ins = {name: stand_in(tensor, "cpu") for name, tensor in tensors if not self.is_in_layer(name)}
        token = torch.zeros(1, 1, dtype=torch.long)
        with contextlib.ExitStack() as hooks, attention.documents((1,)), torch.no_grad():
            for module in self.model.modules():
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            try:
                inputs = model_inputs(token, token)
                torch.func.functional_call(self.model.eval(), stand_ins, (), inputs, tie_weights=False)
            except Reached as reached:
                return called, reached.hidden
        raise LookupError("its forward never calls its first layer")
