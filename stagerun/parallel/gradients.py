"""Sums a step's gradients: over its microbatches, over the replicas, and over the ends of a tied weight."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from stagerun.models.cut.rank_model import RankModel
from stagerun.models.kernels import weight_gradients
from stagerun.parallel.mesh import Mesh
from stagerun.parallel.sharding import keep_gathered, local
from stagerun.parallel.tied import TiedTable

# A bucket ends with the first layer that brings it to this size.
_BUCKET_VALUES = 2**23
# Each gradient starts at a multiple of this, since kernels round differently on unaligned memory.
_ALIGNMENT = 64
# BLAS counts in 32 bits.
_MOST_IN_A_DOT = 2**30


class Gradients:
    """Call `begin`, run the step's passes, take `summed`, and then `clear`."""

    def __init__(self, rank_model: RankModel, mesh: Mesh) -> None:
        self._rank_model, self._mesh = rank_model, mesh
        mesh.connect(mesh.replica_group)
        if rank_model.tied & rank_model.trained.keys():
            mesh.connect(mesh.ends_group)

    def begin(self, microbatches: int) -> None:
        raise NotImplementedError

    def before_backward(self) -> None:
        """Called before each backward pass of one stage and one microbatch."""

    def clear(self) -> None:
        raise NotImplementedError

    def release(self) -> None:
        """Frees their memory, once training is over."""

    def summed(self) -> dict[str, Tensor]:
        rank_model = self._rank_model
        only = next((side.alone for side in rank_model.side_losses if side.alone), "")
        gradients = {name: total for name, total in self._sum_over_replicas().items() if only in name}
        for name in sorted(rank_model.tied & gradients.keys()):
            self._mesh.sum_in_place(gradients[name], self._mesh.ends_group)
        return gradients

    def norm(self, gradients: dict[str, Tensor]) -> float:
        """The norm of the whole model's gradient. It is a collective."""
        rank_model, mesh = self._rank_model, self._mesh
        own = {name: it for name, it in gradients.items() if rank_model.owns(name) and it.numel()}
        square = _summed_squares(
            [it for name, it in own.items() if name not in rank_model.divided], mesh.device
        )
        if rank_model.divided:
            of_experts = _summed_squares(
                [it for name, it in own.items() if name in rank_model.divided], mesh.device
            )
            mesh.sum_in_place(of_experts, mesh.group("ep"))
            square += 0 if rank_model.sharded and mesh.replica else of_experts
        mesh.sum_in_place(square, None if rank_model.sharded else mesh.pipeline_group)
        return square.sqrt().item()

    def _sum_over_replicas(self) -> dict[str, Tensor]:
        raise NotImplementedError


def _summed_squares(tensors: list[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    if tensors[0].is_cuda:
        return torch.stack(torch._foreach_norm(tensors)).double().square().sum()
    # A dot product sums in blocks. `vector_norm` on a CPU loses digits on a large embedding.
    parts = [part for it in tensors for part in it.flatten().split(_MOST_IN_A_DOT)]
    return torch.stack([part @ part for part in parts]).double().sum()


@dataclass
class _Bucket:
    values: Tensor
    layers: set[int | None]
    """None stands for parameters outside the layers, whose gradients are complete only at the end."""
    group: Any
    """The ranks that hold the same parameters."""


class BucketedGradients(Gradients):
    """Gradients are views of a few flat buffers. Each is summed once the last backward pass has left it."""

    def __init__(self, rank_model: RankModel, mesh: Mesh, tied_table: TiedTable | None) -> None:
        """It takes the parameters that FSDP does not."""
        super().__init__(rank_model, mesh)
        if rank_model.divided:
            mesh.connect(mesh.group("expert_replica"))
        self._tied_table = tied_table
        self.totals: dict[Tensor, Tensor] = {}
        """Each parameter's fp32 sum. It is not its `grad`, since torch.compile needs that in its dtype."""
        self._buckets = [self._bucket_for(names) for names in self._names_in_buckets()]
        self._passes: Counter[int | None] = Counter()
        self._microbatches = 0
        self._sums: list[Any] = []
        if mesh.replicas > 1 and mesh.comm_device == mesh.device and not rank_model.sharded:
            rank_model.after_layer_backward = self._after_layer

    def begin(self, microbatches: int) -> None:
        self._microbatches, self._passes, self._sums = microbatches, Counter(), []

    def clear(self) -> None:
        for bucket in self._buckets:
            bucket.values.zero_()

    def release(self) -> None:
        for bucket in self._buckets:
            # The layers hold views of it.
            bucket.values.untyped_storage().resize_(0)

    def _sum_over_replicas(self) -> dict[str, Tensor]:
        for under_way in filter(None, self._sums):
            under_way.wait()
        if self._tied_table:
            self._tied_table.add_gradient(self.totals)
        for bucket in self._buckets[len(self._sums) :]:
            self._mesh.sum_in_place(bucket.values, bucket.group)
        trained = self._rank_model.trained
        return {
            name: self.totals[it.parameter] for name, it in trained.items() if it.parameter in self.totals
        }

    def _take_gradient(self, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is not None:
            self.totals[parameter].add_(gradient)

    def _after_layer(self, index: int) -> None:
        weight_gradients.in_turn(functools.partial(self._start_sums, index))

    def _start_sums(self, finished_layer: int) -> None:
        self._passes[finished_layer] += 1
        # Always in order, since every replica must start the same sums in the same order.
        for bucket in self._buckets[len(self._sums) :]:
            if any(self._passes[layer] < self._microbatches for layer in bucket.layers):
                return
            is_alone = dist.get_world_size(bucket.group) == 1
            self._sums.append(
                None if is_alone else dist.all_reduce(bucket.values, group=bucket.group, async_op=True)
            )

    def _names_in_buckets(self) -> list[list[str]]:
        """Groups the trained parameters into buckets, in the order of the backward pass."""
        rank_model = self._rank_model
        by_layer: dict[int | None, list[str]] = {}
        for name in (
            name for name, it in rank_model.trained.items() if not isinstance(it.parameter, DTensor)
        ):
            by_layer.setdefault(rank_model.layer_of(name), []).append(name)
        buckets: list[list[str]] = []
        size = _BUCKET_VALUES
        for layer in sorted((it for it in by_layer if it is not None), reverse=True):
            if size >= _BUCKET_VALUES:
                buckets.append([])
                size = 0
            buckets[-1] += by_layer[layer]
            size += sum(rank_model.trained[name].master.numel() for name in by_layer[layer])
        buckets += [by_layer.get(None, [])]
        # Fewer ranks hold the same experts, so those have buckets of their own.
        kinds = (
            [it for it in names if (it in rank_model.divided) == kind]
            for names in buckets
            for kind in (True, False)
        )
        return list(filter(None, kinds))

    def _bucket_for(self, names: list[str]) -> _Bucket:
        rank_model = self._rank_model
        parameters = [rank_model.trained[name].parameter for name in names]
        sizes = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in parameters]
        values = torch.zeros(sum(sizes), device=rank_model.device)
        for parameter, room in zip(parameters, values.split(sizes), strict=True):
            # With the parameter's own strides, as the fused optimizers need.
            strides = torch.empty_like(parameter, device="meta").stride()
            self.totals[parameter] = room.as_strided(parameter.shape, strides)
            parameter.register_post_accumulate_grad_hook(self._take_gradient)
        group = self._mesh.group("expert_replica" if names[0] in rank_model.divided else "replica")
        return _Bucket(values, {rank_model.layer_of(name) for name in names}, group)


class ShardedGradients(BucketedGradients):
    """FSDP sums them: after each microbatch or, if the layers stay gathered, in the last backward pass.

    Only those of divided experts go through buckets.
    """

    def __init__(self, rank_model: RankModel, mesh: Mesh, stays_gathered: bool) -> None:
        super().__init__(rank_model, mesh, None)
        self._stays_gathered = stays_gathered
        self._passes_left = 0

    def begin(self, microbatches: int) -> None:
        self._passes_left = microbatches * len(self._rank_model.stages)
        if self._stays_gathered:
            keep_gathered(self._rank_model, True)

    def before_backward(self) -> None:
        self._passes_left -= 1
        if self._stays_gathered and not self._passes_left:
            keep_gathered(self._rank_model, False)

    def clear(self) -> None:
        super().clear()
        for parameter, _ in self._rank_model.trained.values():
            parameter.grad = None

    def _sum_over_replicas(self) -> dict[str, Tensor]:
        return {
            name: torch.zeros_like(master) if parameter.grad is None else local(parameter.grad)
            for name, (parameter, master) in self._rank_model.trained.items()
            if isinstance(parameter, DTensor)
        } | super()._sum_over_replicas()
