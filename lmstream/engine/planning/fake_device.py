"""Makes fake CPU tensors, which have shapes but no values, allocate as a GPU's do, and counts their bytes."""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_MOST_OPERATIONS = 12_000  # a recurrent layer that loops over the tokens would take minutes


class LiveBytes(TorchDispatchMode):
    """Counts the bytes of every tensor that is made within it, until the tensor is freed."""

    def __init__(self, existing: Iterable[Tensor], repeats: int = 1) -> None:
        """It allows `repeats` times as many operations as usual."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.total = self._peak = self._operations = 0
        self._most_operations = repeats * _MOST_OPERATIONS
        self.label = 0  # new tensors are counted under it in `by_label`
        self.by_label = Counter[int]()
        self._known = weakref.WeakSet(each.untyped_storage() for each in existing)

    def take_peak(self) -> int:
        """Returns the most bytes that were live since the last call."""
        peak, self._peak = self._peak, self.total
        return peak

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return func(*args)
        self._operations += 1
        if self._operations > self._most_operations:
            raise RuntimeError("its layers take too many operations")
        result = _run_without_values(func, args, kwargs or {})
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, Tensor) and (storage := each.untyped_storage()) not in self._known:
                self._known.add(storage)
                self._add(self.label, storage.nbytes())
                weakref.finalize(storage, self._add, self.label, -storage.nbytes())
        return result

    def _add(self, label: int, size: int) -> None:
        self.total += size
        self.by_label[label] += size
        self._peak = max(self._peak, self.total)


def _run_without_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func is torch.ops.aten._local_scalar_dense.default and args[0].constant is None:
        return False if args[0].dtype == torch.bool else 0  # models read values to detect rare cases
    if func is torch.ops.aten._grouped_mm.default:  # the experts' product, which torch fakes only in bf16
        left, right = args[:2]
        groups = [len(args[2] if args[2:] else kwargs["offs"])] if right.ndim == 2 else []
        return left.new_empty(*groups, left.shape[-2], right.shape[-1])
    return func(*args, **kwargs)


class CudaKernels(TorchFunctionMode):
    """Replaces the CPU's functions that save other tensors for the backward pass than CUDA's do."""

    def __init__(self, has_flash_attention: bool) -> None:
        super().__init__()
        self._has_flash_attention = has_flash_attention

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.dropout and kwargs["training"] and kwargs["p"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # its mask takes a byte an element
        if func is functional.layer_norm and torch.is_autocast_enabled("cpu"):  # CUDA's autocast uses fp32
            args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
        if func is functional.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        return func(*args, **kwargs)

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if query.shape[1] != key.shape[1] and not self._has_flash_attention:
            with sdpa_kernel(SDPBackend.MATH):  # no other kernel takes grouped queries
                return functional.scaled_dot_product_attention(query, key, value, **options)
        # With dropout, or with values narrower than the keys, a CPU would hold all scores. A GPU does not.
        width, options = value.shape[-1], options | {"dropout_p": 0.0}
        if width < key.shape[-1]:
            value = functional.pad(value, (0, key.shape[-1] - width))
        output = functional.scaled_dot_product_attention(query, key, value, **options)
        return output if output.shape[-1] == width else output[..., :width]
