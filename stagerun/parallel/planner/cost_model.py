"""Estimates of the work and memory of a model's parts, from its shapes alone."""

import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from stagerun.models.cut.skeleton import find_layers
from stagerun.models.experts import stacked
from stagerun.models.families.base import family_of
from stagerun.models.head import chunk_rows
from stagerun.models.lora import Adapter
from stagerun.models.lora_targets import OF_EXPERTS
from stagerun.models.quantization.holding import is_linear
from stagerun.models.quantization.settings import NF4, Quantization, Scheme
from stagerun.spec.job import Job

# Beside its matmuls a layer has attention, norms and activations. The head has only a softmax.
_LAYER_OVERHEAD, _HEAD_OVERHEAD = 1.35, 1.15


class PartCost(NamedTuple):
    work: float
    """For each token, in multiplications."""
    parameters: int
    resident: float
    """Bytes of weights, gradients and optimizer state."""
    gathered: float
    """Bytes while FSDP has it whole."""
    activations: float
    """Bytes for each token that the backward pass needs."""
    added: int = 0
    """An adapter's parameters."""
    learning: int = 0
    """The parameters that train."""
    frozen: float = 0
    """Bytes of the weights that do not."""


@dataclass(frozen=True)
class CostModel:
    layers: list[PartCost]
    embedding: PartCost
    entry: PartCost
    """What the first stage has before its layers, besides the embedding."""
    head: PartCost
    tied: bool
    token_bytes: int
    """Of one token's hidden state."""
    cache_bytes: int
    """Of one token's keys and values in one layer."""
    attention_width: int
    head_weights: int
    width: int
    value_bytes: int
    passes: int
    """Products that a token takes through each weight: forward, to the input, and to the weight."""
    moment_bytes: float
    """Of the optimizer's state, for each parameter that trains."""
    master_bytes: int
    """The same for its fp32 master, where that is a tensor apart from the weight."""
    loading_bytes: float
    """What loading a layer takes in host memory, beyond the layer itself."""

    def flops(self, lengths: list[int], labels: int) -> float:
        """Of the matmuls in a forward pass over these documents, with causal attention."""
        weights = sum(layer.work for layer in self.layers) / _LAYER_OVERHEAD
        attention = len(self.layers) * self.attention_width * sum(length**2 for length in lengths)
        return 2 * (weights * sum(lengths) + attention + self.head_weights * labels)


def profile(
    model: Any,
    job: Job,
    training: bool,
    adapter: Adapter | None,
    labelled: float,
    quantization: Quantization | None,
    stored_size: int,
    on_gpu: bool,
) -> CostModel:
    """`model` is whole, on the meta device. `labelled` is the share of the tokens that the head runs on.

    `stored_size` is the bytes of a plain weight in the checkpoint.
    """
    size = model.dtype.itemsize
    config = model.config.get_text_config()
    full = training and not adapter
    # Half of an adapter's values are in rows too short for 8 bits.
    moments = {"adamw": 8, "adamw_8bit": 2.2 if full else 5, "sgd": 0}[job.train.optimizer] if training else 0
    master = 4 if training and size < 4 and not job.parallel.shard else 0
    # Bytes for each trained parameter: the weight, its master, an fp32 gradient, and the moments.
    trained = (size if master else 4) + master + 4 + moments if training else 0
    layers_name, layers = find_layers(model)
    table = model.get_input_embeddings().weight
    width, streams = table.shape[-1], family_of(config).streams(config)

    # Beside quantized weights, plain ones stay in the 16 bits that they are stored in.
    is_quantized = quantization or (job.model.quantize != "none" and job.model.init == "pretrained")
    frozen_size = min(size, stored_size) if is_quantized else size

    def part(
        work: float, plain: int, activations: float, quantized: int = 0, packed: float = 0, added: int = 0
    ) -> PartCost:
        frozen = (0 if full else plain * frozen_size) + packed
        learning = added + plain * full
        resident = frozen + learning * (trained or size)
        return PartCost(
            work,
            plain + quantized,
            resident,
            frozen + learning * (size + (size + 4) * training),
            activations,
            added,
            learning if training else 0,
            frozen,
        )

    def scheme_of(name: str, is_stack: bool) -> Scheme | None:
        """`name` is a linear layer's, or a stack's with its leaf."""
        if full:
            return None
        own = name.removeprefix(f"{layers_name}.")
        # Checkpoints have a linear layer for each expert.
        own = own.replace(OF_EXPERTS, ".0.").replace("gate_up_proj", "gate_proj") if is_stack else own
        stored = quantization.scheme_of(own) if quantization else None
        stays = stored and quantization and quantization.bits <= 4
        return NF4 if job.model.quantize == "nf4" and not stays else stored

    def layer_part(name: str, layer: nn.Module) -> PartCost:
        work = outputs = packed = 0.0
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
                if not (is_stack or is_linear(module)):
                    continue
                target = own_name + OF_EXPERTS + leaf if is_stack else own_name
                if scheme := scheme_of(target, is_stack):
                    inputs = weight.shape[-2 if stacked.is_input_by_output(module) else -1]
                    quantized += weight.numel()
                    packed += weight.numel() * scheme.bytes_for_a_weight(inputs)
                if adapter and target in adapter.targets:
                    added += adapter.config.r * stack * sum(weight.shape[-2:])
        plain = sum(parameter.numel() for parameter in layer.parameters()) - quantized
        # In a Llama layer this comes to four tensors of the MLP's width and about nine of the model's.
        activations = (4 / 3 * outputs + 2 * width) * size + 4 * streams * width * 4
        return part(_LAYER_OVERHEAD * work, plain, activations, quantized, packed, added)

    head = getattr(model.get_output_embeddings(), "weight", table)
    heads = _count(config, "num_attention_heads", 1)
    shared_heads = _count(config, "num_key_value_heads", heads)
    head_width = _count(config, "head_dim", width // heads)
    task = job.task("train" if training else "infer")
    head = head[:0] if task.purpose() == "pool" else head
    # The share of a pack's tokens whose logits exist at once. The user's own task gets them all.
    with_logits = labelled
    if len(head) and (task.chunks_head() or task.head == "sampler") and not job.code.task:
        # One chunk waits for the backward pass while another is worked on.
        with_logits = min(labelled, 1.5 * chunk_rows(len(head), on_gpu) / job.data.micro_tokens)
    entry_work, entry_parameters = family_of(config).per_layer_inputs(config)
    parts = [layer_part(f"{layers_name}.{index}", layer) for index, layer in enumerate(layers)]
    embedding = part(width, table.numel(), 0)
    if full and head is table and not job.parallel.shard:
        # The head's rank trains a tied table. The first stage has only a copy to look rows up in.
        embedding = embedding._replace(resident=table.numel() * size, learning=0)
    draws_frozen = job.model.init == "random" and not full
    return CostModel(
        parts,
        embedding=embedding,
        entry=part(entry_work, entry_parameters, 0),
        head=part(_HEAD_OVERHEAD * labelled * head.numel(), head.numel(), with_logits * len(head) * size),
        tied=head is table,
        token_bytes=(streams * width + family_of(config).carried_values(config)) * size,
        attention_width=heads * head_width,
        head_weights=head.numel(),
        cache_bytes=2 * shared_heads * head_width * size,
        width=width,
        value_bytes=size,
        passes=3 if full else 2 if training else 1,
        moment_bytes=moments,
        master_bytes=master,
        loading_bytes=max(4 * it.parameters for it in parts)
        if draws_frozen and (is_quantized or size < 4)
        else 0,
    )


def _active_experts(config: Any) -> int:
    return _count(config, "num_experts_per_tok", 0) or _count(config, "top_k_experts", 0)


def _count(config: Any, name: str, default: int) -> int:
    """Some configs have a list in its place, or refuse to give one value for layers that differ."""
    with contextlib.suppress(Exception):
        return value if isinstance(value := getattr(config, name), int) and value > 0 else default
    return default
