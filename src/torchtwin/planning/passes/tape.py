"""Writing ops on tensors that have only shapes, with just enough autograd to write their backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

from torchtwin.ops import FUSED, WAIT, Call, Collective, CollectiveKind, TensorSpec, collective_call
from torchtwin.planning.blocks import Buffer, Line
from torchtwin.twin import Phase

Mark = Literal["", "gemm", "attention", "transfer"]
"""What selective recomputation tells apart."""

COPY_STREAM = 1
"""For copies to and from the host."""


@dataclass(eq=False, slots=True)
class Tensor:
    spec: TensorSpec
    buffer: Buffer
    needs_grad: bool = False
    grad: "Tensor | None" = None

    @classmethod
    def named(cls, name: object, shape: tuple[int, ...], dtype: str, **placement: Any) -> "Tensor":
        spec = TensorSpec(
            dtype, shape, None, placement.pop("device", "cuda"), pinned=placement.pop("pinned", False)
        )
        return cls(spec, Buffer(name, spec.nbytes, **placement))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def rows(self) -> int:
        return self.spec.shape[0]

    @property
    def width(self) -> int:
        return self.spec.shape[-1]

    @property
    def dtype(self) -> str:
        return self.spec.dtype

    def view(self, *shape: int, dtype: str | None = None, strides: tuple[int, ...] | None = None) -> "Tensor":
        """Of the same storage, and outside autograd."""
        spec = self.spec
        return Tensor(
            TensorSpec(dtype or spec.dtype, shape, strides, spec.device, pinned=spec.pinned), self.buffer
        )


def op(name: str, args: Sequence[Any], outputs: Sequence[Tensor] = (), **more: Any) -> Line:
    """`args` may hold tensors, and tuples of them. A name with no namespace is ATen's."""
    buffers = []

    def spelled(argument: Any) -> Any:
        if type(argument) is Tensor:
            buffers.append(argument.buffer)
            return argument.spec
        return tuple(map(spelled, argument)) if type(argument) is tuple else argument

    name = name if "::" in name or name == FUSED else f"aten::{name}"
    call = Call(name, None, spelled(tuple(args)), spelled(tuple(outputs)), **more)
    return Line(call, tuple(buffers))


def transfer(
    kind: CollectiveKind,
    group: int,
    sent: Tensor | None,
    received: Tensor | None,
    handle: Buffer | None = None,
    peer: int | None = None,
) -> Line:
    """With no handle to wait for, it blocks."""
    sides = [[each] if each else [] for each in (sent, received)]
    sizes = (sum(each.spec.nbytes for each in side) for side in sides)
    described = Collective(kind, int(group), next(sizes), next(sizes), peer, blocking=handle is None)
    call = collective_call(described, *([each.spec for each in side] for side in sides))
    return Line(call, (*(each.buffer for side in sides for each in side), handle or Buffer("blocking", None)))


def wait(handle: Buffer) -> Line:
    return Line(WAIT, (handle,))


def hold(*tensors: Tensor) -> Line:
    """It does nothing, but they live until then."""
    return op("torchtwin::fused_away", tensors)


@dataclass
class Statement:
    """Lines of the forward pass that are recomputed together or not at all."""

    mark: Mark
    lines: list[Line] = field(default_factory=list)


Rule = Callable[..., Sequence[Tensor | None]]
"""From the gradient of each output, those of the inputs."""


class Tape:
    def __init__(self) -> None:
        self.forward: list[Statement] = []
        self.backward: list[Line] = []
        self.deferred: list[Line] = []
        """Weights' gradients, where a schedule puts them off."""
        self.module = ""
        self._into: list[Line] | None = None
        self._phase, self._names = Phase.FORWARD, count()
        self._nodes: list[tuple[Sequence[Tensor], Sequence[Tensor], Rule, str]] = []

    def new(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return Tensor.named(next(self._names), shape, dtype)

    def like(self, tensor: Tensor, dtype: str | None = None) -> Tensor:
        return self.new(tensor.shape, dtype or tensor.dtype)

    def handle(self) -> Buffer:
        return Buffer(next(self._names), None)

    def add(self, line: Line, mark: Mark = "") -> None:
        line = Line(line.call, line.buffers, self._phase, self.module, line.stream)
        if self._into is None:
            self.forward.append(Statement(mark, [line]))
        else:
            self._into.append(line)

    def run(self, name: str, result: Tensor, *args: Any, mark: Mark = "") -> Tensor:
        self.add(op(name, args, [result]), mark)
        return result

    def fuse(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], kernels: int = 1) -> None:
        """Kernels that read each input once and write each output once, between them."""
        self.add(op(FUSED, (tuple(inputs), kernels), outputs))

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return self.run("empty", self.new(shape, dtype))

    @contextmanager
    def statement(self, mark: Mark = "") -> Iterator[None]:
        if self._into is None:
            self.forward.append(Statement(mark))
        with self.writing_to(self.forward[-1].lines if self._into is None else self._into):
            yield

    @contextmanager
    def writing_to(self, lines: list[Line]) -> Iterator[None]:
        before, self._into = self._into, lines
        yield
        self._into = before

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        """What is recomputed goes through Python again, and costs the host what forward does."""
        self._phase = Phase.FORWARD
        yield
        self._phase = Phase.BACKWARD

    def record(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], rule: Rule, trains: bool = False
    ) -> None:
        """`trains` says that the rule has weights of its own to find gradients for."""
        if trains or any(each.needs_grad for each in inputs):
            for each in outputs:
                each.needs_grad = True
            self._nodes.append((inputs, outputs, rule, self.module))

    def differentiate(self) -> None:
        """From the gradients that the last outputs have been given."""
        self._phase = Phase.BACKWARD
        with self.writing_to(self.backward):
            self.unwind(0)

    @property
    def nodes(self) -> int:
        return len(self._nodes)

    def unwind(self, nodes: int) -> None:
        """Write the backward pass of all but that many of the first nodes."""
        while len(self._nodes) > nodes:
            inputs, outputs, rule, self.module = self._nodes.pop()
            if not any(each.grad for each in outputs):
                continue
            for each, grad in zip(inputs, rule(*(each.grad for each in outputs)), strict=True):
                if grad and each.needs_grad:
                    each.grad = (
                        self.run("add", self.like(each), each.grad, grad)
                        if each.grad
                        else grad.view(*each.shape)
                    )
