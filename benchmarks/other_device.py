"""A second device for machines without a GPU. It computes on the CPU, and refuses to mix devices as CUDA does.

Registering it cannot be undone, so it is for a process of its own.
"""

import torch
import torch._dynamo  # it must see the real Generator
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME, aten = "elsewhere", torch.ops.aten
_INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
_READING = {
    "_local_scalar_dense",
    "is_nonzero",
    "equal",
    "allclose",
    "nonzero",
    "masked_select",
    "bincount",
    "_unique2",
}
_KERNELS = torch.library.Library("aten", "IMPL")  # for the constructors that no mode sees


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    has_float64 = True  # which Apple's MPS has not
    waits = 0  # how often the host would have had to wait for a GPU

    def __new__(cls, inner):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=f"{NAME}:0"
        )
        tensor.inner = inner
        return tensor

    def tolist(self):
        Elsewhere.waits += 1
        return self.inner.tolist()

    def __deepcopy__(self, memo):
        copy = Elsewhere(self.inner.clone()).requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copy) if isinstance(self, torch.nn.Parameter) else copy

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


def _run(operation, args, kwargs):
    with torch._C.DisableTorchFunction():  # a trace must not see what a real kernel would do
        return _refusing_float64(_on_cpu(operation, args, kwargs))


def _refusing_float64(result):
    made = (leaf for leaf in tree_leaves(result) if isinstance(leaf, Elsewhere))
    if not Elsewhere.has_float64 and any(tensor.dtype == torch.float64 for tensor in made):
        raise TypeError("Cannot convert a Tensor to float64 dtype as this device doesn't support float64")
    return result


def _on_cpu(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    there, asked = any(isinstance(tensor, Elsewhere) for tensor in tensors), kwargs.get("device")
    if not there and (asked is None or asked.type != NAME):
        return operation(*args, **kwargs)
    Elsewhere.waits += _makes_the_host_wait(operation, args, tensors, asked)
    if operation in _INDEXING and isinstance(args[0], Elsewhere):
        tensors = [args[0], *args[2:3]]  # indices may come from the CPU
    here = [tensor for tensor in tensors if not isinstance(tensor, Elsewhere) and tensor.ndim]
    if there and here and operation is not aten.copy_.default:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
    plain_args, plain = tree_map(lambda leaf: leaf.inner if isinstance(leaf, Elsewhere) else leaf, (args, kwargs))
    result = operation(*plain_args, **plain | ({} if asked is None else {"device": torch.device("cpu")}))
    if operation is aten.copy_.default or operation._schema.name.endswith("_"):
        return args[0]
    if asked is not None and asked.type != NAME:
        return result
    result = tree_map(lambda leaf: Elsewhere(leaf) if isinstance(leaf, torch.Tensor) else leaf, result)
    return return_and_correct_aliasing(operation, args, kwargs, result) if there else result


def _makes_the_host_wait(operation, args, tensors, asked):
    """It does for a value, for a result whose size depends on the values, and for a copy from or to its own memory."""
    if operation in _INDEXING:  # to fill by a mask needs no size
        fills = len(args) > 2 and args[2].numel() == 1
        return any(index is not None and index.dtype == torch.bool for index in args[1]) and not fills
    if operation in (aten.copy_.default, aten._to_copy.default):
        return len({tensor.device.type for tensor in tensors} | ({asked.type} if asked else set())) > 1
    return operation.overloadpacket.__name__ in _READING


def install():
    """Registers the device, and returns it."""
    _setup_privateuseone_for_python_backend(NAME)
    getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.float16]
    generator = torch.Generator
    torch.Generator = lambda device=None: generator()
    for name in ("tensor", "as_tensor"):
        setattr(torch, name, _through_cpu(getattr(torch, name)))
    Elsewhere.new_tensor = lambda self, data, dtype=None: torch.tensor(data, dtype=dtype or self.dtype).to(self.device)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    for name, operation in (
        ("empty_strided", aten.empty_strided.default),
        ("empty.memory_format", aten.empty.memory_format),
    ):
        _KERNELS.impl(name, lambda *args, operation=operation, **kwargs: _run(operation, args, kwargs), "PrivateUse1")
    _KERNELS.impl("_copy_from", lambda source, to, *_: _run(aten.copy_.default, (to, source), {}), "PrivateUse1")
    _Factories().__enter__()
    return torch.device(NAME, 0)


def _through_cpu(make):
    return lambda data, *args, device=None, **kwargs: (
        make(data, *args, **kwargs).to(device) if device is not None else make(data, *args, **kwargs)
    )
