"""A schedule as text."""

from collections.abc import Iterator

from devfw.fusion.kernel import Buffer, Expr, Kernel, Place, Schedule


class Listing:
    """A place reads `name[offset + size*stride, ...]`. The text is made only when it is asked for."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._names: dict[Buffer, str] = {}

    def __str__(self) -> str:
        levels = enumerate(self._schedule.levels)
        return "\n".join(line for level, kernels in levels for kernel in kernels for line in self._lines(level, kernel))

    def _lines(self, level: int, kernel: Kernel) -> Iterator[str]:
        yield f"level {level}: {kernel.op} of {kernel.size!r}  # {', '.join(kernel.sources())}".removesuffix("  # ")
        names = {expr: f"v{number}" for number, expr in enumerate(kernel.expressions())}
        for expr, name in names.items():
            yield f"  {name}: {expr.dtype} = {self._value(expr, [names[arg] for arg in expr.args], kernel, names)}"
        yield from (f"  {self._place(place)} = {names[value]}" for place, value in kernel.writes)

    def _value(self, expr: Expr, args: list[str], kernel: Kernel, names: dict[Expr, str]) -> str:
        if expr.place:
            return " at ".join([self._place(expr.place), *args])
        if expr.op == "result":
            return f"{kernel.op}({', '.join(names[operand] for operand in kernel.operands)})"
        return f"{expr.op}({', '.join(args if expr.value is None else [*args, repr(expr.value)])})"

    def _place(self, place: Place) -> str:
        buffer, (offset, dims) = place
        name = self._names.setdefault(buffer, f"{buffer.role}{len(self._names)}")
        return f"{name}[{offset!r} + {', '.join(f'{size!r}*{stride!r}' for size, stride in dims) or 0}]"
