"""`torch.compile` for the parts of a model that are plain tensor code."""

import logging
from collections.abc import Callable

import torch
from torch import nn

from shiftdet.training.optimization.gradients import Gradient


def compile_method[T](method: Callable[..., T]) -> Callable[..., T]:
    # Torch's own random numbers, so that dropout draws what it would without compiling.
    return torch.compile(method, options={"fallback_random": True})


class Compiled:
    """A module's `compiled` names its methods to compile. Outside `run` they stay as they are."""

    def __init__(self, model: nn.Module, enabled: bool) -> None:
        self._methods = [
            (module, name, compile_method(getattr(module, name)))
            for module in (model.modules() if enabled else ())
            for name in getattr(module, "compiled", ())
        ]

    @property
    def enabled(self) -> bool:
        return bool(self._methods)

    def run[T](self, work: Callable[[], T]) -> T:
        """`work()` with the compiled methods. If compiling fails, it starts again without them."""
        if not self.enabled:
            return work()
        from torch._dynamo.exc import TorchDynamoException  # these are slow to import
        from torch._functorch import config

        try:
            for module, name, method in self._methods:
                setattr(module, name, method)
            # The first backward pass must not overwrite what the second still needs.
            with config.patch(donated_buffer=False):
                return work()
        except TorchDynamoException as error:
            cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        finally:
            for module, name, _ in self._methods:
                delattr(module, name)
        logging.getLogger(__name__).warning(
            "Compiling failed, so training goes on without it: %s", cause
        )
        self._methods = []
        return work()

    def reached(self, gradient: Gradient) -> Gradient:
        """Without the zeros that a compiled graph gives to parameters which the loss never used."""
        if not (self.enabled and gradient):
            return gradient
        lengths = torch.stack(torch._foreach_norm(list(gradient.values()))).tolist()
        inside = {parameter for module, *_ in self._methods for parameter in module.parameters()}
        pairs = zip(gradient.items(), lengths, strict=True)
        return {p: values for (p, values), length in pairs if length or p not in inside}
