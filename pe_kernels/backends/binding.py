"""Finds each of a kernel's buffers in a call."""

from collections.abc import Callable, Sequence
from typing import Any

from pe_kernels.backends.constants import NO_CONSTANTS, Constants
from pe_kernels.core import interface, private
from pe_kernels.core.interface import Constant, Input, Kernel, Output
from pe_kernels.core.unrolling import unrolled


class Binding:
    """For calls with the tensors that ``call`` has, and with outputs for the buffers named."""

    def __init__(
        self, kernel: Kernel, call: Any, outputs: Sequence[str], constants: Constants = NO_CONSTANTS
    ) -> None:
        self.kernel, self.constants = kernel, constants
        places = {name: f"outputs[{n}]" for n, name in enumerate(outputs)}
        unclaimed = (f"constants.tensors[{n}]" for n in range(len(constants.tensors)))
        # For each buffer, its role and the expression that finds it, if there is one.
        self._sources: list[tuple[Any, str | None]] = []
        for name, role in interface.members(kernel.buffers).items():
            if role == Output:
                source = places.get(name)
            elif role == Constant:
                source = next(unclaimed, None)
            else:
                source = None if getattr(call, name) is None else f"call.{name}"
            self._sources.append((role, source))

    def tensors(self) -> Callable[[Any, list[Any]], Any]:
        """From a call and its outputs to the kernel's struct of buffers, holding tensors."""
        return self._calling(self.kernel.buffers, [str(source) for _, source in self._sources])

    def addresses(self, pack: Callable[..., bytes]) -> Callable[[Any, list[Any]], bytes]:
        """From a call and its outputs to ``pack`` of the buffers, with addresses for tensors."""
        values, constants = [], iter(self.constants.tensors)
        for role, source in self._sources:
            if source is None:
                values.append("0")
            elif role == Constant:
                values.append(str(next(constants).data_ptr()))  # the result keeps it alive
            elif role == Input:
                values.append(f"address({source})")
            else:
                values.append(f"{source}.data_ptr()" if role == Output else source)
        return self._calling(pack, values)

    def _calling(self, function: Callable[..., Any], values: list[str]) -> Callable[..., Any]:
        expression = f"function({', '.join(values)})"
        names = {"function": function, "constants": self.constants, "address": private.address}
        return unrolled("call, outputs", expression, (), **names)
