"""A device that is not the CPU, has real values, and refuses to mix with the CPU where CUDA refuses.

Its tensors are plain ones on torch's spare device type. Each storage carries the CPU storage that holds its
bytes, and each operation runs the CPU's kernel on those. It cannot be removed, so install it only in a rank.
"""

import functools

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "standin"
MIXED = "Expected all tensors to be on the same device"

aten = torch.ops.aten
_CPU = torch.device("cpu")
CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_TAKE_CPU_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The generic versions of these only call hooks that a device must write for itself.
_NEED_HOOKS = [aten.copy_.default, aten.convolution.default, aten.convolution_backward.default]
# A library's kernels last only as long as it does.
_libraries = []


class _Stream(torch.cpu.Stream):
    def synchronize(self):
        pass


class _Module(_DummyBackendModule):
    """`torch.standin`. Work is done when its call returns, as on the CPU, whose streams do nothing."""

    Stream, Event = _Stream, torch.cpu.Event
    stream = staticmethod(torch.cpu.stream)
    synchronize, set_device = staticmethod(torch.cpu.synchronize), staticmethod(torch.cpu.set_device)

    def current_stream(self, device=None):
        return _Stream()

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


def install():
    _setup_privateuseone_for_python_backend(NAME, _Module())
    everything, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, kernels])
    everything.fallback(_run, "PrivateUse1")
    # torch's generic version of an operation comes before the fallback, and takes several trips through it.
    for op in [*_NEED_HOOKS, *_with_generic_and_cpu_kernels()]:
        kernels.impl(op, functools.partial(_run, op), "PrivateUse1")
    # These touch no values.
    for op in (aten.as_strided.default, aten.view.default, aten._reshape_alias.default):
        kernels.impl(op, functools.partial(op.redispatch, CPU_KERNEL), "PrivateUse1")
    kernels.impl("_to_copy", _blocking_copy, "PrivateUse1")
    # It has no sparse tensors. A dense gradient adds up to the same.
    kernels.impl("embedding_sparse_backward", aten.embedding_dense_backward.default, "PrivateUse1")
    kernels.impl("_has_compatible_shallow_copy_type", _may_swap_data, "PrivateUse1")
    kernels.impl("histc", _histogram, "PrivateUse1")
    # Its streams are not of the class that the operator takes.
    Tensor.record_stream = lambda *_: None
    # FSDP frees a gathered weight by resizing its storage. Here that keeps its memory.
    resize = torch.UntypedStorage.resize_
    torch.UntypedStorage.resize_ = lambda it, size: it if it.device.type == NAME else resize(it, size)
    return torch.device(NAME, 0)


def is_on_device(value):
    return isinstance(value, Tensor) and not (value.is_cpu or value.is_meta)


def on_host(tensor):
    """A CPU tensor that shares its memory."""
    storage = tensor.untyped_storage()
    return _point(torch.empty(0, dtype=tensor.dtype, device=_CPU), storage.host, tensor)


def each(change, value):
    return (
        type(value)([each(change, it) for it in value]) if isinstance(value, (list, tuple)) else change(value)
    )


def tensors_in(value):
    if isinstance(value, (list, tuple)):
        return [tensor for it in value for tensor in tensors_in(it)]
    return [value] if isinstance(value, Tensor) else []


def _with_generic_and_cpu_kernels():
    names = torch._C._dispatch_get_registrations_for_dispatch_key
    for name in set(names("CPU")) & set(names("CompositeExplicitAutogradNonFunctional")):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        yield getattr(getattr(aten, packet), overload or "default")


def _blocking_copy(tensor, non_blocking=False, **kwargs):
    """A copy that does not block would need pinned memory, which Python cannot give a device."""
    return aten._to_copy.default.redispatch(CPU_KERNEL, tensor, **kwargs)


def _may_swap_data(tensor, data):
    """Like CUDA, it allows `parameter.data = ...` across devices, so `Module.to` keeps weights tied."""
    plain = all(it.device.type in ("cpu", NAME) and type(it) in (Tensor, Parameter) for it in (tensor, data))
    return plain or aten._has_compatible_shallow_copy_type.default.decompose(tensor, data)


def _histogram(tensor, *args):
    """Only CUDA counts integers, and mixtures of experts give it those."""
    return _run(aten.histc.default, tensor.double(), *args).to(tensor.dtype)


def _point(tensor, storage, like):
    place = like.storage_offset(), like.shape, like.stride()
    aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, *place)
    return tensor


def _device_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(
        host.data_ptr(), torch.device(NAME, 0), host.nbytes()
    )
    storage.host = host
    return storage


def _require_one_device(op, args, kwargs):
    if op is aten.copy_.default or all(map(is_on_device, tensors_in([args, *kwargs.values()]))):
        return
    given = dict(zip((it.name for it in op._schema.arguments), args, strict=False)) | kwargs
    for argument in op._schema.arguments:
        if argument.name == "indices" and op.overloadpacket in _TAKE_CPU_INDICES:
            continue
        for tensor in tensors_in(given.get(argument.name)):
            # CUDA reads a CPU tensor with no dimensions as a number.
            if not is_on_device(tensor) and (tensor.ndim or argument.is_write):
                raise RuntimeError(f"{MIXED}, but `{argument.name}` of {op} is on {tensor.device}.")


@functools.cache
def _places_of_tensors(op):
    arguments = enumerate(op._schema.arguments)
    return [place for place, it in arguments if isinstance(it.type, torch.TensorType) and not it.kwarg_only]


def _run(op, *args, **kwargs):
    _require_one_device(op, args, kwargs)
    originals, storages = {}, {}
    if any(isinstance(args[place], (int, float)) for place in _places_of_tensors(op)):
        # Python gets a number that torch has wrapped as a bare one, which may need another overload.
        op = op.overloadpacket

    def lower(value):
        if isinstance(value, torch.device) and value.type == NAME:
            return _CPU
        if not is_on_device(value):
            return value
        host, storage = on_host(value), value.untyped_storage()
        originals[id(host)], storages[id(storage.host)] = (host, value), storage
        return host

    def lift(value):
        if not isinstance(value, Tensor) or any(value is it for it in args):
            return value
        host = value.untyped_storage()
        # A view shares the storage of its base, unless the kernel has just grown that.
        storage = storages.get(id(host))
        if storage is None or storage.nbytes() != host.nbytes():
            storage = _device_storage(host)
        _, tensor = originals.get(id(value)) or (None, torch._C._acc.create_empty_tensor((0,), value.dtype))
        return _point(tensor, storage, value)

    return each(lift, op(*each(lower, args), **{name: each(lower, it) for name, it in kwargs.items()}))
