"""Tensors in host memory that answer `cuda`, and the rules that a GPU would hold them to."""

import contextlib
import functools
import os
import threading

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .operators import CUDA_ONLY

aten = torch.ops.aten
HOST = torch.device("cpu")
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_libraries = []  # a library's kernels last as long as it does


@functools.cache
def own_device():
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


os.register_at_fork(after_in_child=own_device.cache_clear)  # preloaded.py forks the ranks


class _Thread(threading.local):
    computing = False  # inside an operation, where the CPU's kernel must see CPU tensors


_thread = _Thread()


@contextlib.contextmanager
def _as_host_tensors():
    was_computing = _thread.computing
    _thread.computing = True
    try:
        with torch._C._DisableTorchDispatch():
            yield
    finally:
        _thread.computing = was_computing


def host_view(tensor):
    """A plain tensor over the same memory."""
    with _as_host_tensors():
        view = torch.empty(0, dtype=tensor.dtype)
        return view.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def on_device(tensor):
    if isinstance(tensor, DeviceTensor):
        return tensor
    return torch.Tensor._make_subclass(DeviceTensor, tensor, dispatch_device=True)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    bytes_to_host = 0  # of all copies so far

    def __repr__(self):
        return f"{host_view(self)!r} on the stand-in"

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        """On a GPU this would move the tensor to the host, and the next operation on it would fail."""
        if not isinstance(other, DeviceTensor):
            raise RuntimeError(f"Tensor.data got tensors on two devices, {own_device()} and {other.device}")
        torch.Tensor.data.__set__(self, other)

    def tolist(self):
        return self.to(HOST).tolist()

    def new_tensor(self, data):
        return torch.tensor(data, dtype=self.dtype, device=own_device())

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator is torch.ops.prim.device.default:
            return HOST if _thread.computing else own_device()
        if any(kind is not cls for kind in types):
            return NotImplemented  # a DTensor goes first, and comes back with its local tensor
        if operator.overloadpacket.__name__ == "_wrap_tensor_autograd":
            return AsyncCollectiveTensor(args[0])
        kwargs = dict(kwargs or {})
        _check(operator, args, kwargs)

        destination = kwargs.get("device") or own_device()
        if operator is aten.copy_.default:
            destination = args[0].device
        if destination == HOST and operator.overloadpacket in (aten.copy_, aten._to_copy):
            cls.bytes_to_host += args[0].nbytes
        if "device" in kwargs:
            kwargs["device"] = HOST
        if operator is aten._to_copy.default:
            kwargs.pop("non_blocking", None)  # it would ask for pinned memory

        if operator in CUDA_ONLY or "c10d" in operator.namespace:  # gloo works on threads of its own
            plain_args, plain_kwargs = tree_map_only(cls, host_view, (args, kwargs))
            result = CUDA_ONLY.get(operator, operator)(*plain_args, **plain_kwargs)
        else:
            with _as_host_tensors():
                result = operator(*args, **kwargs)
        return result if destination == HOST else tree_map_only(torch.Tensor, on_device, result)


def _check(operator, args, kwargs):
    if "_for_cpu" in operator.name():
        raise NotImplementedError(f"{operator} does not exist for CUDA")
    if (kwargs.get("device") or own_device()).index not in (None, own_device().index):
        raise RuntimeError(f"{operator} asks for {kwargs['device']}, but this rank has {own_device()}")
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if operator.namespace == "c10d" and not all(tensor.is_contiguous() for tensor in tensors):
        raise RuntimeError(f"{operator}: NCCL takes only contiguous tensors")
    if operator.overloadpacket in (aten.copy_, aten._has_compatible_shallow_copy_type):
        return
    indices = tree_leaves(args[1]) if operator.overloadpacket in INDEXING and isinstance(args[0], DeviceTensor) else []
    for tensor in tensors:
        is_written = operator._schema.is_mutable and tensor is args[0]
        is_scalar = tensor.ndim == 0 and not is_written  # CUDA takes those from the host, and indices too
        if not (isinstance(tensor, DeviceTensor) or is_scalar or any(tensor is index for index in indices)):
            raise RuntimeError(f"{operator} got tensors on two devices, {own_device()} and {tensor.device}")


def register_factories():
    """torch builds every other way to make a tensor on these."""
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)

    def register(operator, uninitialized):
        def make(*args, **kwargs):
            _check(operator, args, kwargs)
            tensor = operator(*args, **{**kwargs, "device": HOST})
            if uninitialized and tensor.is_floating_point():
                tensor.fill_(torch.nan)  # so that reading it shows
            return on_device(tensor)

        library.impl(operator, make, "CUDA")

    for operator in aten.empty.memory_format, aten.empty_strided.default:
        register(operator, uninitialized=True)
    for operator in aten.arange.default, aten.arange.start, aten.arange.start_step:
        register(operator, uninitialized=False)
