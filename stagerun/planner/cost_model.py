"""Estimates of the work and memory of a model's parts, from its shapes alone."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from stagerun.data.prefixes import REPEAT_COST
from stagerun.models import latent_attention
from stagerun.models.adapters.patterns import end_names
from stagerun.models.adapters.targets import OF_EXPERTS, vision_linears
from stagerun.models.adapters.tuning import Tuning
from stagerun.models.cut.skeleton import find_layers
from stagerun.models.experts import stacked
from stagerun.models.families.base import family_of
from stagerun.models.head import chunk_rows, is_capped
from stagerun.models.quantization.holding import is_linear
from stagerun.models.quantization.settings import MADE_ON_LOADING, Quantization, Scheme
from stagerun.models.vision import parts as vision
from stagerun.planner.sizes import TrainedBytes
from stagerun.spec.job import Job

# Beside its matmuls a layer has attention, norms and activations. The head has only a softmax.
_LAYER_OVERHEAD, _HEAD_OVERHEAD = 1.35, 1.15
# That covers attention in documents of up to this length.
_SHORT_DOCUMENT = 2048


class PartCost(NamedTuple):
    work: float
    """Multiplications for each token."""
    parameters: int
    resident: float
    """Bytes of weights, gradients and optimizer state."""
    gathered: float
    """Bytes while FSDP has it whole."""
    activations: float
    """Bytes for each token that the backward pass needs, if there is one."""
    added: int = 0
    """An adapter's parameters."""
    trainable: int = 0
    """How many parameters train."""
    frozen: float = 0
    """Bytes of frozen weights."""
    passes: float = 1
    """Matmuls for each weight: forward, the input's gradient, and the weight's gradient."""
    experts: Any = None
    """The `PartCost` of its stacked experts alone, without an adapter's matrices."""
    window: float = 0
    """The most tokens that one attends to."""

    @property
    def saved(self) -> float:
        return self.activations if self.passes > 1 else 0


_NO_PART = PartCost(0, 0, 0, 0, 0)


@dataclass(frozen=True)
class CostModel:
    layers: list[PartCost]
    embedding: PartCost
    entry: PartCost
    """What the first stage has before its layers, besides the embedding."""
    head: PartCost
    tied: bool
    token_bytes: int
    """Bytes of one token's hidden state."""
    cache_bytes: int
    """Bytes of one token's keys and values in one layer."""
    attention_width: int
    head_weights: int
    width: int
    value_bytes: int
    trained: TrainedBytes
    loading_bytes: float
    """What loading a layer takes in host memory, beyond the layer itself."""
    head_tokens: float = math.inf
    """Past this many tokens a pack holds no more logits at once, since the head runs in chunks."""
    repeat_cost: float = REPEAT_COST
    """The activations of a token in a shared prefix, as a share of those of any other token."""
    active_experts: int = 0
    """How many a token goes to."""
    tower: PartCost = _NO_PART
    """The vision tower and the projector, on the first stage."""

    @property
    def passes(self) -> float:
        """The parts' mean `passes`, weighted by their work."""
        parts = [*self.layers, self.head]
        return sum(part.passes * part.work for part in parts) / (sum(part.work for part in parts) or 1)

    @property
    def resident(self) -> float:
        """Bytes of the whole model's weights, gradients and optimizer state."""
        ends = [self.entry, self.tower, self.head, *[self.embedding] * (not self.tied)]
        return sum(part.resident for part in self.layers + ends)

    def long_attention(self, layer: PartCost, document_tokens: float) -> float:
        """Multiplications for each token, beyond those in the layer's `work`."""
        return self.attention_width * max(0, min(document_tokens, 2 * layer.window) - _SHORT_DOCUMENT)

    def flops(self, lengths: list[int], labels: int) -> float:
        """The FLOPs of the matmuls in a forward pass over these documents, with causal attention."""
        weights = sum(layer.work for layer in self.layers) / _LAYER_OVERHEAD
        attention = len(self.layers) * self.attention_width * sum(length**2 for length in lengths)
        return 2 * (weights * sum(lengths) + attention + self.head_weights * labels)


def profile(
    tuning: Tuning,
    job: Job,
    training: bool,
    labelled: float,
    quantization: Quantization | None,
    stored_size: int,
    on_gpu: bool,
    pixels: float = 0,
) -> CostModel:
    """`labelled` is the share of the tokens that the head runs on.

    `stored_size` is the bytes of a plain weight in the checkpoint. `pixels` is how many values the
    vision tower takes for each token.
    """
    model, adapter = tuning.model, tuning.adapter
    size = model.dtype.itemsize
    config = model.config.get_text_config()
    full = training and not adapter
    trained = TrainedBytes.of(job, size, is_adapter=bool(adapter))
    layers_name, layers = find_layers(model)
    table = model.get_input_embeddings().weight
    width, streams = table.shape[-1], family_of(config).streams(config)

    # Beside quantized weights, plain ones stay in the 16 bits that they are stored in.
    is_quantized = (quantization and not full) or (
        job.model.quantize != "none" and job.model.init == "pretrained"
    )
    frozen_size = min(size, stored_size) if is_quantized else size

    def part(
        work: float,
        plain: int,
        activations: float,
        in_full: int,
        quantized: int = 0,
        packed: float = 0,
        added: int = 0,
    ) -> PartCost:
        """`in_full` counts the unquantized parameters that train."""
        frozen = (plain - in_full) * frozen_size + packed
        trainable = added + in_full
        return PartCost(
            work,
            plain + quantized,
            frozen + trainable * (trained.resident if training else size),
            frozen + trainable * (size + (size + 4) * training),
            activations,
            added,
            trainable if training else 0,
            frozen,
            2 + in_full / max(1, plain + quantized) if training else 1,
        )

    def trainable_in(name: str, module: nn.Module) -> int:
        return sum(it.numel() for own, it in module.named_parameters(name) if own in tuning.trained)

    def scheme_of(name: str, is_stack: bool) -> Scheme | None:
        """`name` is a linear layer's, or a stack's with its leaf."""
        if full:
            return None
        own = name.removeprefix(f"{layers_name}.")
        # Checkpoints have a linear layer for each expert.
        own = own.replace(OF_EXPERTS, ".0.").replace("gate_up_proj", "gate_proj") if is_stack else own
        stored = quantization.scheme_of(own) if quantization else None
        stays = stored and quantization and quantization.bits <= 4
        return stored if stays else MADE_ON_LOADING.get(job.model.quantize, stored)

    def layer_part(name: str, layer: nn.Module, counts_adapter: bool = True) -> PartCost:
        work = outputs = copied = packed = 0.0
        quantized = added = 0
        for own_name, module in layer.named_modules(prefix=name):
            for leaf, weight in module.named_parameters(recurse=False):
                if weight.ndim < 2 or isinstance(module, nn.Conv1d) or leaf.endswith("bias"):
                    continue
                # Experts are stacked in one tensor, and a token meets only some.
                stack = weight.shape[:-2].numel()
                copies = min(stack, _active_experts(config) or stack)
                work += copies * weight.shape[-2:].numel()
                outputs += copies * weight.shape[-2:].numel() / width
                is_stack = leaf in stacked.weights_of(module)
                # Each of a token's experts keeps a copy of its input, and of its output.
                copied += copies * width * is_stack
                if not (is_stack or is_linear(module)):
                    continue
                target = own_name + OF_EXPERTS + leaf if is_stack else own_name
                is_plain = f"{own_name}.{leaf}" in tuning.kept_plain
                if not is_plain and (scheme := scheme_of(target, is_stack)):
                    inputs = weight.shape[-2 if stacked.is_input_by_output(module) else -1]
                    quantized += weight.numel()
                    packed += weight.numel() * scheme.bytes_for_a_weight(inputs)
                if counts_adapter and adapter and target in adapter.targets:
                    added += adapter.config.r * stack * sum(weight.shape[-2:])
        plain = sum(parameter.numel() for parameter in layer.parameters()) - quantized
        # In a Llama layer this comes to four tensors of the MLP's width and about nine of the model's.
        activations = (4 / 3 * outputs + copied + 2 * width) * size + 4 * streams * width * 4
        return part(
            _LAYER_OVERHEAD * work, plain, activations, trainable_in(name, layer), quantized, packed, added
        )

    def whole_layer(index: int, layer: nn.Module) -> PartCost:
        name = f"{layers_name}.{index}"
        stacks = [it for it in layer.named_modules(prefix=name) if stacked.weights_of(it[1])]
        experts = layer_part(stacks[0][0], stacks[0][1], counts_adapter=False) if stacks else None
        return layer_part(name, layer)._replace(experts=experts, window=_window(config, index))

    def tower_part() -> PartCost:
        named = {name: model.get_submodule(name) for name in vision.vision_modules(model)}
        count = sum(it.numel() for module in named.values() for it in module.parameters())
        in_full = sum(trainable_in(*it) for it in named.items())
        adapted = [
            model.get_submodule(it) for it in vision_linears(model) if adapter and it in adapter.targets
        ]
        added = sum(adapter.config.r * sum(it.weight.shape) for it in adapted) if adapter else 0
        patches = pixels / vision.values_in_a_patch(model.config) if named else 0
        # As in a layer of the text model, a patch keeps about two values for each row of a matrix.
        kept = (
            2
            * patches
            * size
            * count
            / _count(getattr(model.config, "vision_config", None), "hidden_size", width)
        )
        found = part(_LAYER_OVERHEAD * patches * count, count, kept, in_full, added=added)
        return found if found.trainable else found._replace(passes=1)

    head = getattr(model.get_output_embeddings(), "weight", table)
    heads = _count(config, "num_attention_heads", 1)
    shared_heads = _count(config, "num_key_value_heads", heads)
    head_width = _count(config, "head_dim", width // heads)
    widths = _count(config, "qk_head_dim", head_width) + _count(config, "v_head_dim", head_width)
    attended = (heads + shared_heads) * widths
    cached_values = 2 * shared_heads * head_width
    if latent_attention.has_latents(model):
        cached_values = 2 * _count(config, "kv_lora_rank", 0) + _count(config, "qk_rope_head_dim", 0)
    task = job.task("train" if training else "infer")
    head = head[:0] if task.pools() else head
    # The share of a pack's tokens whose logits exist at once. The user's own task gets them all.
    with_logits, head_tokens = labelled, math.inf
    if len(head) and (task.chunks_head() or task.head == "sampler") and not job.code.task:
        # One chunk waits for the backward pass while another is worked on.
        rows = 1.5 * chunk_rows(len(head), on_gpu, is_capped(config))
        with_logits = min(labelled, rows / job.data.micro_tokens)
        head_tokens = max(job.data.micro_tokens, rows / max(labelled, 1e-9))
    entry_work, entry_parameters = family_of(config).per_layer_inputs(config)
    parts = [whole_layer(*it) for it in enumerate(layers)]
    in_full = {parameter for name, parameter in model.named_parameters() if name in tuning.trained}
    embedding = part(width, table.numel(), 0, table.numel() if table in in_full else 0)
    new_rows = any(end_names(model)[0] in rows.modules for rows in tuning.rows)
    if training and not (table in in_full or new_rows or (adapter and adapter.ends)):
        parts = _without_backward_before_training(parts)
    if table in in_full and head is table and not job.parallel.shard:
        # The head's rank trains a tied table. The first stage has only a copy to look rows up in.
        embedding = embedding._replace(resident=table.numel() * size, trainable=0)
    is_random_and_frozen = job.model.init == "random" and not full
    return CostModel(
        parts,
        embedding=embedding,
        entry=part(entry_work, entry_parameters, 0, entry_parameters if full and table in in_full else 0),
        head=part(
            _HEAD_OVERHEAD * labelled * head.numel(),
            head.numel(),
            with_logits * len(head) * size * (5 / 3 if is_capped(config) else 1),
            head.numel() if head in in_full else 0,
            # An 8-bit head that is tied is a second copy.
            packed=head.numel() if head is table and job.model.quantize == "int8" and not training else 0,
        ),
        tower=tower_part(),
        active_experts=_active_experts(config),
        tied=head is table,
        token_bytes=(streams * width + family_of(config).carried_values(config)) * size,
        attention_width=heads * head_width,
        head_weights=head.numel(),
        head_tokens=head_tokens,
        repeat_cost=min(1, max(REPEAT_COST, attended * size / max(it.activations for it in parts))),
        cache_bytes=cached_values * size,
        width=width,
        value_bytes=size,
        trained=trained,
        loading_bytes=max(4 * it.parameters for it in parts)
        if is_random_and_frozen and (is_quantized or size < 4)
        else 0,
    )


def _without_backward_before_training(layers: list[PartCost]) -> list[PartCost]:
    first = next((index for index, layer in enumerate(layers) if layer.trainable), len(layers))
    return [layer._replace(passes=1) for layer in layers[:first]] + layers[first:]


def _window(config: Any, layer: int) -> float:
    window = _count(config, "sliding_window", 0) or _count(config, "attention_chunk_size", 0) or math.inf
    if layer >= len(kinds := getattr(config, "layer_types", None) or ()):
        return window
    windows = {
        "full_attention": math.inf,
        "attention": math.inf,
        "sliding_attention": window,
        "chunked_attention": window,
    }
    return windows.get(kinds[layer], 0)


def _active_experts(config: Any) -> int:
    return _count(config, "num_experts_per_tok", 0) or _count(config, "top_k_experts", 0)


def _count(config: Any, name: str, default: int) -> int:
    """A positive integer from the config. Some configs have a list, or raise if layers differ."""
    with contextlib.suppress(Exception):
        return value if isinstance(value := getattr(config, name), int) and value > 0 else default
    return default
