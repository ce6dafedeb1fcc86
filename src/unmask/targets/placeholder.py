"""A tensor that has a shape but no values. A model that is run on one shows every operation that it applies to it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # an ATen operation and its arguments -> its result


class Placeholder(Tensor):
    """Stands for values that depend on the input. No code can read them, so none can branch on them unseen."""

    ids: Tensor  # a number for each element; views of a placeholder share these, as tensors share their memory
    handler: Handler

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, ids: Tensor, dtype: torch.dtype, handler: Handler) -> "Placeholder":
        self: Placeholder = Tensor._make_wrapper_subclass(
            cls, ids.shape, ids.stride(), ids.storage_offset(), dtype=dtype, device=ids.device
        )
        self.ids, self.handler = ids, handler
        return self

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Placeholder))
        return first.handler(operation, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """Assigning `data` is no operation to torch, so it is passed on as the one that it amounts to."""
        self.handler(torch.ops.aten.set_.source_Tensor, (self, other), {})

    def tolist(self) -> Any:
        """The handler is asked for a value, so that it learns of the attempt even if the model catches the error."""
        return self.handler(torch.ops.aten._local_scalar_dense.default, (self,), {})

    def numpy(self, *, force: bool = False) -> Any:
        return self.tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Placeholder{tuple(self.shape)}"
