"""Gives a rank's stages their weights, and applies each transform to them, in this order:

1. Quantized weights stay packed as they are read. NF4 is made from the stored weights, a matrix at a time.
2. Adapters wrap the layers, quantized or not, and new tokens get rows of their own.
3. Fast linears replace what is still a plain nn.Linear, an adapter's matrices included. For inference on
   a CPU, their weights are laid out anew.
4. Deferred weight gradients are a mode of those. `TrainStep` turns it on, once it has the gradient sums.
5. Recomputation wraps each call of a layer, and changes no module. The rank model does it.
6. Sharding replaces the parameters, so nothing may be added or cast after it.
7. Offloading moves frozen weights and masters to the host, and wraps each call of a layer.
8. Compiling traces the layer as all the rest have left it.

Steps 1 to 7 are done for one layer before the next is read, so that a rank never holds more than one layer
that is not yet quantized, sharded or offloaded.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from stagerun.models import compiling
from stagerun.models.adapters.dora import MAGNITUDE
from stagerun.models.adapters.tuning import Tuning
from stagerun.models.classifier import HEAD
from stagerun.models.cut.rank_model import Trained
from stagerun.models.cut.skeleton import in_fp32
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.families.base import family_of
from stagerun.models.kernels import fast_linear
from stagerun.models.kernels.inference import panels
from stagerun.models.quantization import holding
from stagerun.models.weights.loading import packing
from stagerun.models.weights.loading.fill import (
    Fill,
    filled_units,
    from_seed,
    from_source,
    from_tensors,
    packed_from_source,
)
from stagerun.models.weights.source import ModelSource
from stagerun.parallel.host_memory import moved_to_host
from stagerun.parallel.mesh import Mesh
from stagerun.parallel.offload import LayerOffload
from stagerun.parallel.sharding import place
from stagerun.spec.job import Job, Kind
from stagerun.telemetry.console import Console


@dataclass
class Parallelizer:
    rank_model: TransformersRankModel
    job: Job
    kind: Kind
    source: ModelSource
    tuning: Tuning
    mesh: Mesh
    console: Console
    is_tight: bool
    """Whether the rank will use nearly all of its memory."""

    def parallelize(self, resuming: bool, flops: float, offload: frozenset[str]) -> None:
        """`flops` are a rank's for the whole job. They decide whether compiling pays."""
        rank_model, keys = self.rank_model, self.job.model
        dtypes = {
            name: torch.float32 if in_fp32(rank_model.model, self._dtype, name) else parameter.dtype
            for name, parameter in rank_model.model.named_parameters()
        }
        wide = torch.float32 if self.tuning.trains_all or keys.init == "random" else None
        layer_offload = LayerOffload(rank_model.device, offload) if offload - {"optimizer"} else None
        # A unit is a layer or, with no prefix, all that is outside the layers.
        for prefix, unit in filled_units(rank_model, self._fill(resuming), wide, self.tuning.trained):
            unit.to(rank_model.device).requires_grad_(False)
            self._apply_quantization(prefix, unit)
            trained = self._apply_tuning(prefix, unit, dtypes)
            self._apply_fast_linears(prefix, unit)
            working = {name: dtypes.get(name) or self._dtype_of_added(name) for name in trained}
            place(rank_model, unit if prefix else rank_model, trained, working, self.mesh)
            if "optimizer" in offload:
                self._offload_masters(trained)
            if layer_offload and (index := rank_model.layer_of(prefix)) is not None:
                layer_offload.take(index, unit)
        if layer_offload:
            rank_model.layer_runner.around = layer_offload.around
        if not rank_model.sharded:
            rank_model.use_sparse_embedding()
        if self.kind == "train" and not self.tuning.trains_all:
            rank_model.learn_where_training_starts(self.mesh.gather)
        if rank_model.skeleton.route.carried:
            rank_model.learn_carried_forms(self.mesh.gather)
        self._apply_compile(flops, offloads_layers=bool(layer_offload))

    def _apply_quantization(self, prefix: str, unit: nn.Module) -> None:
        if prefix and self.job.model.quantize == "nf4":
            packing.quantize_the_rest(prefix, unit, self._dtype, self.tuning.kept_plain)
        if self._is_whole_on_cpu and self._dtype == torch.bfloat16 and self.job.generates(self.kind):
            holding.use_cpu_kernel(unit)

    def _apply_tuning(
        self, prefix: str, unit: nn.Module, dtypes: dict[str, torch.dtype]
    ) -> dict[str, nn.Parameter]:
        """Returns the parameters that train, and casts those that stay frozen."""
        own = {name: p for name, p in unit.named_parameters(prefix.rstrip(".")) if p.is_floating_point()}
        if self.tuning.trains_all:
            return own
        for name, parameter in own.items():
            parameter.data = parameter.data.to(torch.float32 if name in self.tuning.trained else dtypes[name])
        added = self.tuning.attach(prefix, unit, self.rank_model)
        for name in added.keys() - self.tuning.trained:
            added[name].requires_grad_(False).data = added[name].data.to(self._dtype_of_added(name))
        return {name: it for name, it in (own | added).items() if name in self.tuning.trained}

    def _dtype_of_added(self, name: str) -> torch.dtype:
        """What counts of a magnitude is how far it is from a row's length, which bf16 would round away."""
        return torch.float32 if MAGNITUDE in name else self._dtype

    def _apply_fast_linears(self, prefix: str, unit: nn.Module) -> None:
        fast_linear.use_fast_linears(unit)
        if not (self._is_whole_on_cpu and self.kind == "infer"):
            return
        # A head that is tied to the embedding would be held twice.
        if panels.gains(self.job.generates(self.kind)) and (prefix or not self.is_tight):
            panels.lay_out(unit)
        else:
            embedding = self.rank_model.model.get_input_embeddings() if self.rank_model.is_first else None
            fast_linear.lay_out_for_inference(unit, embedding)

    def _offload_masters(self, names: Iterable[str]) -> None:
        """In fp32, and under FSDP, the master is the weight itself."""
        for name in names:
            parameter, master = self.rank_model.trained[name]
            if parameter.dtype != master.dtype:
                self.rank_model.trained[name] = Trained(parameter, moved_to_host(master.contiguous()))

    def _apply_compile(self, flops: float, offloads_layers: bool) -> None:
        mode, mesh = self.job.model.compile, self.mesh
        if mode == "never":
            return
        pays = compiling.pays(flops, mesh.device, self.job.generates(self.kind))
        if mode == "auto" and not all(mesh.gather(pays)):
            return
        if obstacle := self._obstacle_to_compiling():
            if mode == "always":
                self.console.say(f"Warning: model.compile does nothing with {obstacle}.")
        elif why := next(filter(None, mesh.gather(compiling.why_it_cannot(mesh.device))), None):
            self.console.say(f"Warning: the layers run uncompiled, and a little slower: {why}")
        else:
            self.console.say(
                "Compiling the layers, which makes the first step slow. model.compile=never skips it."
            )
            # A graph would hold on to the weights and the buffers that offloading swaps.
            if not offloads_layers:
                self.rank_model.compile_layers(self.kind == "train")

    def _obstacle_to_compiling(self) -> str | None:
        if self.job.generates(self.kind) and self.rank_model.skeleton.route.why_no_cache:
            return "a model that generates without a cache"
        is_packed = any(isinstance(module, holding.Holder) for module in self.rank_model.modules())
        if self.job.generates(self.kind) and any(self.mesh.gather(is_packed)):
            return "generation from quantized weights"
        if not self.rank_model.skeleton.route.packed:
            return "a model that runs a document at a time"
        if self.rank_model.skeleton.route.shares_prefixes:
            return "replies that share their prompts"
        if not family_of(self.source.config).compiles:
            return "this architecture"
        if any(self.mesh.gather(compiling.loops_over_experts(self.rank_model.model))):
            return "experts that run one at a time"
        return "capture" if self.job.capture.on else None

    def _fill(self, resuming: bool) -> Fill:
        tuning = self.tuning
        if tuning.trains_all and resuming:
            return from_tensors()
        if self.job.model.init == "random":
            return from_seed(self.job.train.seed, is_frozen=not tuning.kept_plain - {HEAD})
        if self.kind == "train" and not tuning.adapter:
            return from_source(self.source)
        to_nf4 = self.job.model.quantize == "nf4"
        return packed_from_source(self.source, to_nf4, tuning.kept_plain)

    @property
    def _dtype(self) -> torch.dtype:
        return self.rank_model.skeleton.dtype

    @property
    def _is_whole_on_cpu(self) -> bool:
        return self.rank_model.device.type == "cpu" and not self.rank_model.sharded
