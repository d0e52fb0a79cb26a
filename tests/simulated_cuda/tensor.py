"""Tensors on the simulated device, and the rules that CUDA applies to every operator."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload

from tests.simulated_cuda.device import cuda_error, simulated
from tests.simulated_cuda.kernels import Kernel, kernel_for

DEVICE, HOST = torch.device("cuda", 0), torch.device("cpu")

_COPIES = {"copy_", "_foreach_copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_NO_KERNEL = {"_to_copy", "_local_scalar_dense", "resize_", "set_", *_COPIES}
# The host needs their result, or its size, before it can go on.
_WAITING = {"equal", "allclose", "nonzero", "masked_select", "bincount"}
_WAITING |= {"_unique", "_unique2", "unique_dim", "unique_consecutive"}
_MAY_WAIT = {"_local_scalar_dense", "_to_copy", "repeat_interleave", *_WAITING, *_COPIES, *_INDEXING}
_make_wrapper = Tensor._make_wrapper_subclass


class SimulatedTensor(Tensor):
    """Has the shape and dtype of `inner`, the CPU tensor that holds its values."""

    inner: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(op, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: "SimulatedTensor") -> None:
        self.inner = value.inner.detach()
        with torch._C._DisableTorchDispatch():
            torch._C.TensorBase.data.__set__(self, value)

    def data_ptr(self) -> int:
        return self.inner.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.inner.untyped_storage()

    def record_stream(self, stream: object) -> None:
        """All work is done at once, so no stream is still using freed memory."""

    def tolist(self) -> Any:
        simulated.wait("tolist")
        return self.inner.tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(deepcopy(vars(self) | {"inner": None}, memo), inner=copy.inner)
        return copy

    def __format__(self, spec: str) -> str:
        return format(repr(self) if self.ndim else self.item(), spec)

    def __repr__(self) -> str:
        return f"{self.inner!r} on {DEVICE}"


class _Operator(NamedTuple):
    op: OpOverload  # held, so that its id stays its own
    name: str
    kernel: Kernel
    is_python: bool  # it runs as it is, and calls the kernels
    is_view: bool
    launches_kernel: bool
    is_random: bool
    may_resize: bool


_operators: dict[int, _Operator] = {}  # by id, as an operator's hash is written in Python


def _describe(op: OpOverload) -> _Operator:
    name, is_python = op.overloadpacket.__name__, op.namespace == "torch_attn"
    _operators[id(op)] = _Operator(
        op,
        name,
        kernel=OPDEFS[op.name()]._init_fn if is_python else kernel_for(op),
        is_python=is_python,
        is_view=op.is_view,
        launches_kernel=name not in _NO_KERNEL and "empty" not in name,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        may_resize=not (name.endswith("_") and (name in _COPIES or torch.Tag.pointwise in op.tags)),
    )
    return _operators[id(op)]


def run(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    return _dispatch(op, args, kwargs)


def _dispatch(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs one operator on the inner tensors, and wraps the results that belong on the device.

    A tiny run comes here ten thousand times, so the usual case calls as little as it can.
    """
    operator = _operators.get(id(op)) or _describe(op)
    _, name, kernel, is_python, is_view, launches_kernel, is_random, _ = operator
    if is_python:
        return kernel(*args, **kwargs)
    given: dict[int, Tensor] = {}  # by the id of the tensor that holds the values
    on_host: list[Tensor] = []
    inner_args = _unwrap(args, given, on_host)
    inner_kwargs, target, on_device = kwargs, None, True
    if kwargs:
        inner_kwargs = dict(zip(kwargs, _unwrap(kwargs.values(), given, on_host), strict=True))
        target = kwargs.get("device")
        on_device = target is None or target == DEVICE or target.type == "cuda"
        if target and on_device:
            if target.index:
                raise cuda_error("invalid device ordinal")
            inner_kwargs["device"] = HOST
    if not is_view:
        simulated.check(launches_kernel)
        if on_host:
            _check_devices(name, args, kwargs, on_host)
    if name in _MAY_WAIT and (kind := _kind_of_wait(name, args, kwargs)):
        simulated.wait(kind)
    if is_random:
        with _device_generator():
            result = kernel(*inner_args, **inner_kwargs)
    else:
        result = kernel(*inner_args, **inner_kwargs)
    if on_device:
        return _wrap(result, given, operator)
    is_pinned = name == "_to_copy" and target == HOST and kwargs.get("non_blocking")
    return result.pin_memory() if is_pinned else result


def _unwrap(values: Any, given: dict[int, Tensor], on_host: list[Tensor]) -> list[Any]:
    # By hand: torch's pytree takes several times as long as a tiny model's operators.
    inners = []
    for each in values:
        kind = type(each)
        if kind is SimulatedTensor:
            given[id(each.inner)], each = each, each.inner
        elif kind is list or kind is tuple:
            each = _unwrap(each, given, on_host)
        elif kind is not int and isinstance(each, Tensor):
            given[id(each)] = each
            on_host.append(each)
        inners.append(each)
    return inners


def _wrap(result: Any, given: dict[int, Tensor], operator: _Operator) -> Any:
    if not isinstance(result, Tensor):
        is_sequence = type(result) in (list, tuple)
        return type(result)([_wrap(each, given, operator) for each in result]) if is_sequence else result
    owner = given.get(id(result))
    if owner is None:
        if not operator.is_view:
            simulated.account_for(result.untyped_storage())
        return _holding(result)
    if operator.may_resize and type(owner) is SimulatedTensor and _layout(owner) != _layout(result):
        simulated.account_for(result.untyped_storage())
        owner.data = _holding(result)
    return owner


def _holding(inner: Tensor) -> SimulatedTensor:
    tensor = _make_wrapper(
        SimulatedTensor,
        inner.shape,
        inner.stride(),
        inner.storage_offset(),
        None,
        inner.dtype,
        torch.strided,
        DEVICE,
    )
    tensor.inner = inner
    return tensor


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _check_devices(name: str, args: Any, kwargs: Any, on_host: list[Tensor]) -> None:
    """CUDA takes a CPU tensor only in a copy, as an index, or as a scalar that it reads."""
    if name in _COPIES:
        return
    if name in _INDEXING and args[0].is_cuda:
        on_host = [each for each in on_host if not any(each is index for index in args[1])]
    written = args[0] if name.endswith("_") else kwargs.get("out")
    if any(each.is_cpu and (each.ndim or each is written) for each in on_host):
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"cuda:0 and cpu! (in {name})"
        )


def _kind_of_wait(name: str, args: Any, kwargs: Any) -> str | None:
    if name == "_local_scalar_dense":
        return "item or bool"
    if name == "_to_copy":
        return "copy to host" if kwargs.get("device") == HOST and not kwargs.get("non_blocking") else None
    if name in _COPIES:
        pairs = [args[:2]] if name == "copy_" else zip(*args[:2], strict=True)
        return next(filter(None, (_copy_wait(*pair, any(args[2:])) for pair in pairs)), None)
    if name in _INDEXING:
        indices = [each for each in args[1] if each is not None]
        if any(each.is_cpu for each in indices):
            return "index from host"
        fills = name != "index" and len(indices) == 1 and args[2].is_cpu  # torch makes it a masked_fill
        return "boolean mask" if not fills and any(each.dtype == torch.bool for each in indices) else None
    return None if kwargs.get("output_size") else name


def _copy_wait(to: Tensor, source: Tensor, non_blocking: bool) -> str | None:
    if to.is_cuda == source.is_cuda or not to.numel():
        return None
    if to.is_cuda:
        return None if non_blocking else "blocking copy to device"
    return None if non_blocking and to.is_pinned() else "copy to host"


@contextmanager
def _device_generator() -> Iterator[None]:
    """The device has its own random numbers, and leaves the CPU's as they were."""
    host = torch.get_rng_state()
    torch.set_rng_state(simulated.generator.get_state())
    try:
        yield
    finally:
        simulated.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)
