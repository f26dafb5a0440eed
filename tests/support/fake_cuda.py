"""CUDA tensors without values, on a torch that has no CUDA, so that a step can run at its real size in no memory."""

import ctypes
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from handrail.hf.experts.forward import rounded_of
from handrail.hf.experts.stack import Stack

triton = pytest.importorskip("triton")

DEVICE = torch.device("cuda", 0)
_CPU, _CUDA = 0, 1  # in c10's DeviceType
_L4 = {"multi_processor_count": 58, "memory_clock_rate": 6_251_000, "memory_bus_width": 192}  # near enough a T4
_SORT_WORKSPACE = 32  # bytes for each value: CUDA sorts long rows as one array of keys, indices and row numbers


class Meter(TorchDispatchMode):
    """Counts the operations on CUDA tensors, the bytes that they read and write, and the most memory that they hold.

    A fake tensor raises wherever the host would wait for a value. `from_host` names the operations that mix devices.
    """

    def __init__(self):
        super().__init__()
        self.operations = self.moved = self.held = self.peak = 0
        self.from_host = []
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        given, made = ([it for it in tree_leaves(each) if torch.is_tensor(it)] for each in ((args, kwargs), result))
        if not made or operation.is_view:
            return result
        if len({tensor.device.type for tensor in given + made}) > 1:
            self.from_host.append(str(operation))
        if made[0].is_cuda and "empty" not in str(operation):
            self.operations += 1
            self.moved += _traffic(operation.overloadpacket.__name__, given, made)
        old = {id(tensor.untyped_storage()) for tensor in given}
        for storage in (tensor.untyped_storage() for tensor in made if tensor.is_cuda):
            if id(storage) not in old and storage not in self._storages:
                self._storages.add(storage)
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        if operation.overloadpacket is torch.ops.aten.sort:
            self.peak = max(self.peak, self.held + _SORT_WORKSPACE * given[0].numel())
        return result

    def _change(self, nbytes):
        self.held += nbytes
        self.peak = max(self.peak, self.held)


def _traffic(name, given, made):
    """An operation passes once over each of its tensors, unless it only looks values up."""
    if name in ("gather", "index", "index_select"):
        given = [*given[1:], *made]
    elif name == "searchsorted":
        given = given[1:]
    return sum(tensor.nbytes for tensor in {id(it): it for it in given}.values()) + sum(it.nbytes for it in made)


@contextmanager
def _device_guard():
    """Lends CUDA the CPU's device guard, which does nothing. Indexing a tensor needs one for its device."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    own = guards[_CUDA]
    guards[_CUDA] = own or guards[_CPU]
    try:
        yield
    finally:
        if not own:
            guards[_CUDA] = None


def _launch(kernel, *args, **options):
    assert all(each.is_cuda for each in args if torch.is_tensor(each)), f"{kernel.fn.__name__} got a host tensor"


def _fused_attention(query, keys, values, mask, scale):
    """Takes what CUDA's memory-efficient attention does: its output, and a mask in the query's type."""
    bias = None if mask is None else mask.to(query.dtype)
    output = query.new_empty(*query.shape[:-1], values.shape[-1])
    del bias
    return output


@contextmanager
def fake_cuda(capability=(8, 9)):
    """Within the block, tensors are fake and may be on `DEVICE`. Triton's launches do nothing."""
    major, minor = capability
    card = SimpleNamespace(major=major, minor=minor, **_L4)
    patches = {
        "triton.JITFunction.run": _launch,
        "torch.cuda.device": lambda _: nullcontext(),
        "torch.cuda.get_device_capability": lambda *_: capability,
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch.Tensor.pin_memory": lambda tensor: tensor,
        "torch.from_numpy": lambda values: values,  # a fake tensor could not be turned back for its upload
        "torch.Tensor.is_set_to": lambda tensor, other: tensor is other,
        "torch.nn.functional.grouped_mm": lambda rows, weights, **_: rows.new_empty(len(rows), weights.shape[-1]),
        "torch.cuda.get_device_properties": lambda *_: card,
        "handrail.hf.experts.stack.Routing.used": {0: slice(None)},
        "handrail.runners.packed.kernels.scaled_dot_product_attention": _fused_attention,
        "handrail.runners.packed.kernels.causal_lower_right": lambda *_: None,
    }
    with ExitStack() as stack:
        for target, value in patches.items():
            stack.enter_context(mock.patch(target, value))
        stack.enter_context(_device_guard())
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield


def on_fake_cuda(model):
    """Gives a model that was built on `meta` fake tensors on `DEVICE`. Call it inside `fake_cuda`."""
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None:
                    tensors[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device=DEVICE)
        for name, stack in rounded.stacks.items() if (rounded := rounded_of(module)) else ():
            weights, scales = (torch.empty_like(each, device=DEVICE) for each in (stack.weights, stack.scales))
            rounded.stacks[name] = Stack(weights, stack.in_features, scales)
    return model
