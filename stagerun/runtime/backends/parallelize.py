"""The one place where a job changes a model's layers. It loads a rank's stages and applies, in this order:

1. Quantization. Stored quantized weights stay packed, and model.quantize takes one matrix at a time.
2. Adapters, which wrap the layers, quantized or not. New tokens get rows of their own.
3. Fast linears, which replace each remaining nn.Linear. For inference on a CPU their weights are repacked.
4. Sharding. It replaces the parameters, so nothing may be added or cast after it.
5. Offloading, which moves frozen weights and master weights to the host.
6. Turning dropout off, and the hooks that capture activations.
7. Compiling, which traces each layer as the other steps have left it.

In training, `add_side_losses` comes before these. `start_gradients` comes after them, and has the fast
linears add straight into the step's gradient sums. `warm_up` has all these fast paths tried before the first
pack: once the model is built, and for training again in `start_gradients`.

Steps 1 to 5 are done for one layer before the next is read, so a rank never holds more than one layer that
is not yet quantized, sharded or offloaded.

Gradient checkpointing changes no module: `LayerRunner` wraps the call. What an architecture needs in order
to run packed is no choice of a job's: `Skeleton` does that, so that the self-check covers it.
"""

import gc
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from stagerun.models import attention, compiling, dropout
from stagerun.models.adapters.dora import MAGNITUDE
from stagerun.models.adapters.tuning import Tuning
from stagerun.models.classifier import HEAD
from stagerun.models.cut.custom_model import CustomRankModel
from stagerun.models.cut.rank_model import RankModel, Trained, Work
from stagerun.models.cut.skeleton import in_fp32
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.experts import stacked
from stagerun.models.experts.routers import Routers
from stagerun.models.families.base import family_losses, family_of
from stagerun.models.kernels import fast_linear, grouped, trial
from stagerun.models.kernels.inference import panels, prepacked
from stagerun.models.quantization import holding
from stagerun.models.side_loss import SideLoss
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
from stagerun.parallel.gradients import BucketedGradients, Gradients, ShardedGradients
from stagerun.parallel.host_memory import moved_to_host
from stagerun.parallel.mesh import Mesh
from stagerun.parallel.offload import LayerOffload
from stagerun.parallel.sharding import place
from stagerun.parallel.tied import TiedTable
from stagerun.planner.layout import Layout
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

    def parallelize(
        self, resuming: bool, flops: float, offload: frozenset[str], uses_dropout: bool, captured: set[str]
    ) -> None:
        """`flops` is this rank's work in the whole job, which decides whether compiling pays.

        `captured` names the modules whose outputs are saved.
        """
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
        if not uses_dropout:
            dropout.turn_off(rank_model)
        rank_model.capture(captured)
        self._apply_compile(flops, offloads_layers=bool(layer_offload))

    def _apply_quantization(self, prefix: str, unit: nn.Module) -> None:
        quantizer, head = self._quantizer, self.rank_model.is_last and self.rank_model.head.module
        if prefix and quantizer:
            packing.quantize_the_rest(prefix, unit, self._dtype, self.tuning.kept_plain, quantizer)
        # An adapter may add to the head, or replace it.
        is_adapted = bool(self.tuning.rows or (self.tuning.adapter and self.tuning.adapter.ends))
        is_adapted = is_adapted or any(self.rank_model.layer_of(it) is None for it in self.tuning.replaced)
        is_for_head = head and not prefix and not is_adapted and self.kind == "infer"
        if is_for_head and quantizer and quantizer.method == "int8":
            packing.quantize_head(head, self._dtype, quantizer)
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
        """A DoRA magnitude differs from its row's norm by so little that bf16 would round it away."""
        return torch.float32 if MAGNITUDE in name else self._dtype

    def _apply_fast_linears(self, prefix: str, unit: nn.Module) -> None:
        fast_linear.use_fast_linears(unit)
        for experts in filter(stacked.weights_of, unit.modules()):
            if self._runs_own_experts():
                stacked.take_over(experts)
        if not (self._is_whole_on_cpu and self.kind == "infer"):
            return
        attention.use_inference_kernels(unit)
        prepacked.lay_out_int8(unit)
        # A head that is tied to the embedding would be held twice.
        generates, has_room = self.job.generates(self.kind), prefix or not self.is_tight
        # Packing gains little on many rows, and rules out compiling.
        if generates and has_room and self.job.model.compile != "always":
            prepacked.lay_out_bf16(unit)
        if panels.gains(generates) and has_room:
            panels.lay_out(unit)
        else:
            embedding = self.rank_model.model.get_input_embeddings() if self.rank_model.is_first else None
            fast_linear.lay_out_for_inference(unit, embedding)

    def _runs_own_experts(self) -> bool:
        device = self.rank_model.device
        # transformers' experts would wait for the GPU in each layer, which rules out CUDA graphs.
        waits = device.type != "cpu" and not grouped.is_native(device, self._dtype)
        is_wrong = grouped.fails_its_trial(device, self._dtype, self.kind == "train")
        return is_wrong or (waits and self.job.samples_completions(self.kind))

    def _offload_masters(self, names: Iterable[str]) -> None:
        """In fp32, and under FSDP, the master is the weight itself."""
        for name in names:
            parameter, master = self.rank_model.trained[name]
            if parameter.dtype != master.dtype:
                self.rank_model.trained[name] = Trained(parameter, moved_to_host(master.contiguous()))

    def _apply_compile(self, flops: float, offloads_layers: bool) -> None:
        job, mesh, model = self.job, self.mesh, self.rank_model
        compiles = self._gains_from_compiling(flops, job.generates(self.kind))
        # Sampling takes one of training's three passes. A CPU's fast linears for it cannot be traced.
        compiles_rollouts = (
            job.task(self.kind).on_policy
            and not model.sharded
            and all(mesh.gather(trial.runs_on(mesh.device)))
            and self._gains_from_compiling(flops / 3, generates=True)
        )
        if not (compiles or compiles_rollouts):
            return
        if why := next(filter(None, mesh.gather(compiling.why_it_cannot(mesh.device))), None):
            return self.console.say(f"Warning: the layers run uncompiled, and a little slower: {why}")
        self.console.say("Compiling the layers, which makes the start slow. model.compile=never skips it.")
        # A graph would hold on to the weights and the buffers that offloading swaps.
        if compiles and not offloads_layers:
            model.compile_layers(self.kind == "train")
        if compiles_rollouts and not offloads_layers:
            model.compiled_for_generating = {at: compiling.compiled(it) for at, it in model.layers.items()}

    def _gains_from_compiling(self, flops: float, generates: bool) -> bool:
        mode, mesh = self.job.model.compile, self.mesh
        if mode == "never":
            return False
        if mode == "auto" and not all(mesh.gather(compiling.pays(flops, mesh.device, generates))):
            return False
        if (obstacle := self._obstacle_to_compiling(generates)) and mode == "always":
            self.console.say(f"Warning: model.compile does nothing with {obstacle}.")
        return not obstacle

    def _obstacle_to_compiling(self, generates: bool) -> str | None:
        if generates and self.rank_model.skeleton.route.why_no_cache:
            return "a model that generates without a cache"
        if not self.mesh.has_free_replicas:
            return "expert or context parallelism"
        if self.job.model.quantize == "int8":
            return "model.quantize=int8"
        is_packed = any(
            isinstance(it, holding.Holder | prepacked.Prepacked) for it in self.rank_model.modules()
        )
        if generates and any(self.mesh.gather(is_packed)):
            return "generation from quantized weights"
        if not self.rank_model.skeleton.route.packed:
            return "a model that runs a document at a time"
        if self.rank_model.shares_in_training and not generates:
            return "rows that share their prefixes"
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
        return packed_from_source(self.source, self._quantizer, tuning.kept_plain)

    @property
    def _quantizer(self) -> packing.Quantizer | None:
        method = self.job.model.quantize
        return None if method == "none" else packing.Quantizer(method, self.rank_model.device)

    @property
    def _dtype(self) -> torch.dtype:
        return self.rank_model.skeleton.dtype

    @property
    def _is_whole_on_cpu(self) -> bool:
        return self.rank_model.device.type == "cpu" and not self.rank_model.sharded


def add_side_losses(model: nn.Module, job: Job, tuning: Tuning) -> list[SideLoss]:
    """Attaches the routers' and the indexers' losses. Call it before the model is cut."""
    keys, adapter = job.train, tuning.adapter
    own = family_losses(model, keys, adapter.targets if adapter else None)
    return [Routers(model, keys.router_loss), *own] if keys.router_loss else own


def parallelize_custom(
    rank_model: CustomRankModel, mesh: Mesh, training: bool, defers: bool, captured: set[str]
) -> None:
    """The steps that apply to a model of the user's own. `defers` is set for a zero-bubble schedule."""
    for module in rank_model.built.values():
        # The user's model may take gradients itself, so its layers are replaced only where that is needed.
        if defers:
            fast_linear.use_fast_linears(module)
        trained = {name: it for name, it in module.named_parameters() if it.requires_grad and training}
        dtypes = {name: parameter.dtype for name, parameter in trained.items()}
        for parameter in trained.values():
            parameter.data = parameter.data.to(torch.float32)
        place(rank_model, module, trained, dtypes, mesh)
    rank_model.capture(captured)


def start_gradients(
    rank_model: RankModel, mesh: Mesh, tied_table: TiedTable | None, layout: Layout
) -> Gradients:
    """Call it after a checkpoint has been read, so that the sums do not add to that peak in memory."""
    gradients: Gradients
    if rank_model.sharded:
        gradients = ShardedGradients(rank_model, mesh, layout.stays_gathered)
    else:
        gradients = BucketedGradients(rank_model, mesh, tied_table)
        # An adapter's matrices are too small to gain from it.
        large = [it.parameter for name, it in rank_model.trained.items() if ".lora_" not in name]
        fast_linear.add_gradients_to(rank_model, {it: gradients.totals[it] for it in large})
    warm_up(rank_model, mesh, training=True, tied_table=tied_table)
    return gradients


def warm_up(rank_model: RankModel, mesh: Mesh, training: bool, tied_table: TiedTable | None = None) -> None:
    """A collective. If any rank has a GPU then all take part, since sharded layers are gathered."""
    if isinstance(rank_model, TransformersRankModel) and any(mesh.gather(trial.runs_on(mesh.device))):
        if tied_table:
            tied_table.send_rows([Work(rank_model.filler)])
        rank_model.warm_up(training)
        # Cycles may hold the pack's activations, and the loops never collect what start-up has made.
        gc.collect()
