"""Prepares loaded parameters for a run: their precision, their fp32 master weights, and their shards."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from stagerun.models.cut.rank_model import RankModel, Trained
from stagerun.parallel.mesh import Mesh

# CPU kernels round differently on memory that is not aligned as torch's own, and a resume must be exact.
_ALIGNMENT = 64
# A share of the experts is a plain tensor, and a DTensor only for saving.
_EXPERT_MESH = "stagerun_expert_mesh"


def place(
    rank_model: RankModel,
    unit: nn.Module,
    trained: Mapping[str, nn.Parameter],
    dtypes: Mapping[str, torch.dtype],
    mesh: Mesh,
) -> None:
    """`trained` has the unit's trainable parameters, in fp32. `dtypes` has what each computes in."""
    places = {parameter: name for name, parameter in unit.named_parameters()}
    for parameter in places:
        is_plain = parameter.is_floating_point() and not isinstance(parameter, DTensor)
        if is_plain and parameter.data_ptr() % _ALIGNMENT:
            parameter.data = parameter.data.clone()
    for parameter in trained.values():
        parameter.requires_grad_()
    if rank_model.sharded:
        shares = {
            it for module in unit.modules() if hasattr(module, "share") for it in module.parameters(False)
        }
        _shard(unit, min(dtypes.values(), key=lambda dtype: dtype.itemsize, default=None), mesh, shares)
    for name, loaded in trained.items():
        parameter = unit.get_parameter(places[loaded])
        rank_model.trained[name] = Trained(parameter, local(parameter.detach()))
        if name in rank_model.divided:
            vars(parameter)[_EXPERT_MESH] = mesh["ep"]
        if not isinstance(parameter, DTensor):
            parameter.data = parameter.data.to(dtypes[name])
            # Autograd adds up a weight's uses in this dtype. Stacked experts that run once need no fp32 copy.
            if parameter.ndim <= 2 or not rank_model.runs_layers_once:
                parameter.grad_dtype = torch.float32
            else:
                parameter.grad_dtype = parameter.dtype


def _shard(unit: nn.Module, dtype: torch.dtype | None, mesh: Mesh, ignored: set[nn.Parameter]) -> None:
    """Applies FSDP. torch's schedules would keep an FSDP stage gathered for the entire step.

    But they see only our `_Adapter`. So without `keep_gathered`, a layer is gathered only while it runs.
    """
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    sharded: Any = fully_shard(
        unit,
        mesh=mesh["replica"],
        mp_policy=policy,
        reshard_after_forward=True,
        ignored_params=ignored or None,
    )
    # The loss is already divided by the whole step's weight.
    sharded.set_force_sum_reduction_for_comms(True)
    sharded.set_gradient_divide_factor(1.0)
    if hasattr(sharded, "set_reduce_scatter_unused_params") and not isinstance(unit, RankModel):
        # Needed for an expert that gets no token on one replica.
        sharded.set_reduce_scatter_unused_params(True)


def keep_gathered(rank_model: RankModel, keeps: bool) -> None:
    """While `keeps` is set, layers stay gathered and gradients add up locally, so nothing is sent."""
    for module in rank_model.modules():
        if isinstance(module, FSDPModule):
            module.set_reshard_after_forward(not keeps, recurse=False)
            module.set_reshard_after_backward(not keeps, recurse=False)
            module.set_requires_gradient_sync(not keeps, recurse=False)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def placed_like(model: Tensor, values: Tensor) -> Tensor:
    """Wraps this rank's `values` as a DTensor with the sharding of `model`, if that is sharded or divided."""
    experts: Any = vars(model).get(_EXPERT_MESH)
    if not ((experts or isinstance(model, DTensor)) and values.ndim):
        return values
    mesh, rows = (
        (model.device_mesh, len(model))
        if isinstance(model, DTensor)
        else (experts, len(model) * experts.size())
    )
    # torch would move offloaded values to the mesh's device.
    mesh = _on_host(mesh) if values.is_cpu and not model.is_cpu else mesh
    like = torch.empty(rows, *values.shape[1:], device="meta")
    return DTensor.from_local(values, mesh, [Shard(0)], shape=like.shape, stride=like.stride())


@functools.cache
def _on_host(mesh: DeviceMesh) -> DeviceMesh:
    return DeviceMesh.from_group(mesh.get_group(), "cpu")


def whole(tensor: Tensor, mesh: Mesh) -> Tensor:
    """Gathers a sharded tensor, as a collective. `full_tensor` crashes on GPU tensors over gloo."""
    if not isinstance(tensor, DTensor):
        return tensor
    own, count = tensor.to_local().to(mesh.comm_device), tensor.device_mesh.size()
    # As in `torch.chunk`, the last shards may be shorter.
    missing = -(-len(tensor) // count) - len(own)
    own = F.pad(own, [0, 0] * (own.ndim - 1) + [0, missing]).contiguous()
    shards = own.new_empty(count, *own.shape)
    dist.all_gather(list(shards), own, tensor.device_mesh.get_group())
    return shards.flatten(0, 1)[: len(tensor)]
