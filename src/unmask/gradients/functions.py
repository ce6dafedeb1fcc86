"""Intercept hand-written autograd Functions.

They bypass a TorchFunctionMode. Their `apply` is often bound at import and, from torch 2.14, is no Python
function. But torch looks up `forward` and `backward` on the class at each call, so those are what we wrap.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd import Function

Forward = Callable[..., Any]
Backward = Callable[..., tuple[Tensor | None, ...]]
# The class, its forward pass with any ctx bound, its arguments -> the result, and a backward pass to use instead.
Interceptor = Callable[[type[Function], Forward, tuple[Any, ...]], tuple[Any, Backward | None]]


def user_functions(base: type[Function] = Function) -> Iterator[type[Function]]:
    for cls in base.__subclasses__():
        if not cls.__module__.startswith(("torch.", "unmask.gradients", "unmask.targets")):
            yield cls
        yield from user_functions(cls)


@contextmanager
def intercepted(classes: Iterable[type[Function]], interceptor: Interceptor) -> Iterator[None]:
    wrappers = {cls: _wrappers(cls, interceptor) for cls in classes}  # all first: a subclass inherits the originals
    with ExitStack() as stack:
        for cls, methods in wrappers.items():
            for name, wrapper in methods.items():
                stack.enter_context(patch.object(cls, name, staticmethod(wrapper)))
        yield


def _wrappers(cls: type[Function], interceptor: Interceptor) -> dict[str, Callable[..., Any]]:
    backward_name = "backward" if cls.vjp is Function.vjp else "vjp"
    forward, backward, setup = cls.forward, getattr(cls, backward_name), cls.setup_context
    separate_setup = setup is not Function.setup_context
    waiting: list[Backward | None] = []

    @functools.wraps(forward)
    def new_forward(*args: Any, **kwargs: Any) -> Any:
        bound = functools.partial(forward, *args[: not separate_setup], **kwargs)
        result, replacement = interceptor(cls, bound, args[not separate_setup :])
        if separate_setup:
            waiting.append(replacement)
        else:
            args[0].unmask_backward = replacement
        return result

    def new_setup(ctx: Any, inputs: Any, output: Any) -> Any:
        ctx.unmask_backward = waiting.pop() if waiting else None
        return setup(ctx, inputs, output)

    def new_backward(ctx: Any, *gradients: Any) -> Any:
        replacement = getattr(ctx, "unmask_backward", None)
        return backward(ctx, *gradients) if replacement is None else replacement(*gradients)

    wrappers: dict[str, Callable[..., Any]] = {"forward": new_forward, backward_name: new_backward}
    return {**wrappers, "setup_context": new_setup} if separate_setup else wrappers


def true_backward(inputs: list[Any], result: Any) -> Backward:
    """Backpropagate through the graph that the forward pass built from the leaves among `inputs`."""
    outputs = result if isinstance(result, tuple) else (result,)

    def carries(value: Any) -> bool:
        return isinstance(value, Tensor) and value.requires_grad

    def backward(*gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        pairs = [
            (out, given) for out, given in zip(outputs, gradients, strict=True) if carries(out) and given is not None
        ]
        leaves = [value for value in inputs if carries(value)]
        if not pairs or not leaves:
            return (None,) * len(inputs)
        ends, weights = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(ends, leaves, weights, allow_unused=True, retain_graph=True))
        return tuple(next(found) if carries(value) else None for value in inputs)

    return backward
