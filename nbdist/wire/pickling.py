"""Values between the notebook's namespace and a rank's.

cloudpickle, with four changes. A notebook function reads the globals of the side that it lands on instead
of a frozen copy. A class goes back to the side that defined it by reference. Tensor data travels beside
the pickle, from the CPU. A parameter that the rank already holds is not duplicated, so that an optimizer
sent after its model still trains it.
"""

from __future__ import annotations

import contextvars
import ctypes
import io
import pickle
import types
import weakref
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
from cloudpickle import cloudpickle as internals

from nbdist.wire import names, sources

Namespace = dict[str, Any]


@dataclass(frozen=True)
class Parcel:
    body: bytes
    buffers: tuple[Any, ...] = ()
    cells: tuple[sources.Source, ...] = ()  # where its functions were written
    reads: frozenset[str] = frozenset()  # the globals that those functions use


_landing: contextvars.ContextVar[tuple[Namespace, str]] = contextvars.ContextVar("landing")
_kernel_classes: weakref.WeakSet[type] = weakref.WeakSet()  # filled on ranks only
_parameters: weakref.WeakValueDictionary[tuple[int, ...], torch.Tensor] = weakref.WeakValueDictionary()


def pack(value: Any, namespace: Namespace, *, replacing: Collection[int] | None = None) -> Parcel:
    """`replacing` holds the ids of the parameters to send anew; the rank reuses others. None: all."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(file, buffers, namespace, replacing)
    pickler.dump(value)
    cells = filter(None, map(sources.cell_source, pickler.filenames))
    return Parcel(file.getvalue(), tuple(buffers), tuple(cells), frozenset(pickler.reads))


def unpack(parcel: Parcel, namespace: Namespace, *, rank_device: str | None = None) -> Any:
    """In the kernel, leave `rank_device` out."""
    for cell in parcel.cells:
        sources.register(cell)
    known = set(internals._DYNAMIC_CLASS_TRACKER_BY_CLASS)
    token = _landing.set((namespace, rank_device or ""))
    try:
        return pickle.loads(parcel.body, buffers=parcel.buffers)
    finally:
        _landing.reset(token)
        if rank_device:
            _kernel_classes.update(set(internals._DYNAMIC_CLASS_TRACKER_BY_CLASS) - known)


def before_fork(namespace: Namespace) -> None:
    """Give the notebook's classes the ids by which both sides will know them."""
    values = list(namespace.values())
    classes = [value if issubclass(type(value), type) else type(value) for value in values]
    seen = set()
    while classes:
        cls = classes.pop()
        if id(cls) not in seen and cls.__module__ == "__main__":
            seen.add(id(cls))
            internals._get_or_create_tracker_id(cls)
            classes += [*cls.__bases__, *(v for v in vars(cls).values() if issubclass(type(v), type))]


def after_fork(namespace: Namespace) -> None:
    _kernel_classes.update(internals._DYNAMIC_CLASS_TRACKER_BY_CLASS)
    for value in list(namespace.values()):
        _parameters.update((_stamp(parameter), parameter) for parameter in parameters_of(value))


def parameters_of(value: Any) -> list[torch.Tensor]:
    if issubclass(type(value), torch.nn.Module) and "_parameters" in vars(value):
        return [p for p in torch.nn.Module.parameters(value) if type(p) is torch.nn.Parameter]
    return [value] if type(value) is torch.nn.Parameter else []


def _stamp(parameter: torch.Tensor) -> tuple[int, ...]:
    """Changes when the kernel's parameter is replaced or written to."""
    if parameter.is_inference() or parameter.layout is not torch.strided:
        return (id(parameter),)
    return id(parameter), parameter.data_ptr(), parameter._version


class _Globals:
    """Stands for the namespace of the side that unpacks."""


class _Pickler(cloudpickle.Pickler):
    def __init__(
        self,
        file: io.BytesIO,
        buffers: list[pickle.PickleBuffer],
        namespace: Namespace,
        replacing: Collection[int] | None,
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers.append)
        self._namespace, self._replacing = namespace, replacing
        self.filenames: set[str] = set()
        self.reads: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is _Globals:
            return _landing_namespace, ()
        if kind is types.FunctionType:
            return self._reduce_function(value)
        if issubclass(kind, torch.Tensor):
            return self._reduce_tensor(value)
        if issubclass(kind, type) and kind.__hash__ is type.__hash__ and value in _kernel_classes:
            return _known_class, (internals._get_or_create_tracker_id(value), value.__qualname__)
        return super().reducer_override(value)

    def _reduce_function(self, function: types.FunctionType) -> Any:
        reduced = super().reducer_override(function)
        if reduced is NotImplemented:
            return reduced
        self.filenames.add(function.__code__.co_filename)
        if function.__globals__ is not self._namespace:
            return reduced
        self.reads |= names.globals_read(function.__code__)
        make, (code, _, *rest), (attributes, slots), *tail = reduced
        return make, (code, _Globals(), *rest), (attributes, {**slots, "__globals__": {}}), *tail

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if hasattr(tensor, "placements") and hasattr(tensor, "to_local"):
            raise TypeError("a DTensor is spread over ranks: use its .full_tensor() or .to_local()")
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
            return NotImplemented
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            return NotImplemented if tensor.is_cpu else tensor.detach().cpu().__reduce_ex__(5)
        data = tensor.detach().cpu().resolve_conj().resolve_neg()
        strides = torch.empty_like(data, device="meta").stride()
        data = data.contiguous()
        memory = (ctypes.c_char * data.nbytes).from_address(data.data_ptr())
        memory.owner = data  # type: ignore[attr-defined]
        is_parameter = type(tensor) is torch.nn.Parameter
        reuse = self._replacing is not None and id(tensor) not in self._replacing
        layout = (tensor.dtype, tuple(tensor.shape), strides, not tensor.is_cpu, tensor.requires_grad)
        buffer = pickle.PickleBuffer(memory) if data.nbytes else b""
        arguments = (buffer, *layout, _stamp(tensor) if is_parameter else None, reuse)
        return _make_tensor, arguments, vars(tensor) or None, None, None, _set_attributes


def _landing_namespace() -> Namespace:
    return _landing.get()[0]


def _known_class(tracker_id: str, name: str) -> type:
    try:
        return internals._DYNAMIC_CLASS_TRACKER_BY_ID[tracker_id]
    except KeyError:
        # The kernel has redefined the class and let the old one go.
        return _landing_namespace()[name]


def _make_tensor(
    buffer: Any,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    accelerated: bool,
    requires_grad: bool,
    stamp: tuple[int, ...] | None,
    reuse: bool,
) -> torch.Tensor:
    rank_device = _landing.get()[1]
    if stamp and reuse and (held := _parameters.get(stamp)) is not None:
        return held
    # Copied, because storage on a borrowed buffer cannot be resized, as FSDP and DeepSpeed do.
    device = rank_device if accelerated and rank_device else "cpu"
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if tensor.numel():
        tensor.copy_(torch.frombuffer(buffer, dtype=dtype).view(shape))
    if stamp is None:
        return tensor.requires_grad_(requires_grad)
    parameter = torch.nn.Parameter(tensor, requires_grad)
    if rank_device:
        _parameters[stamp] = parameter
    return parameter


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
