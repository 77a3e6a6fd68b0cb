"""C for one nest of loops. Sizes and strides are constants in it, and addresses are not, so like loops are shared."""

from dataclasses import dataclass

from fedkeel.kernels.graph.formulas import C_TYPES, LOOKUP, Expression, Formula, arrays_in, natural_order
from fedkeel.kernels.graph.views import Array

_PARTIAL_SUMS = 8
"""A reduction along memory keeps this many, whatever the processor, and the compiler makes vectors of them."""
_MOST_ON_THE_STACK = 1024
_SIMD = '_Pragma("omp simd") '
_COMBINED = {"sum": "{0} + {1}", "max": "MAXIMUM({0}, {1})", "min": "MINIMUM({0}, {1})"}


@dataclass(frozen=True)
class Loop:
    """A function's body, which gets the arrays' addresses as `p`, and a part of `extent` from `begin` to `end`."""

    body: str
    arrays: list[Array]
    extent: int


class _Nest:
    """The loops over some arrays of one shape, of which the first is written. Axes are joined where all allow it."""

    def __init__(self, arrays: list[Array], shape: tuple[int, ...], order: list[int]) -> None:
        self.arrays = list(dict.fromkeys(arrays))
        self.sizes: list[int] = []
        self.strides: list[list[int]] = []
        for axis in (axis for axis in order if shape[axis] > 1):
            strides = [array.strides[axis] for array in self.arrays]
            if self.sizes and self.strides[-1] == [shape[axis] * stride for stride in strides]:
                self.sizes[-1] *= shape[axis]
                self.strides[-1] = strides
            else:
                self.sizes.append(shape[axis])
                self.strides.append(strides)
        self.shared_axis: int | None = None

    def header(self, axis: int) -> str:
        first, end = ("begin", "end") if axis == self.shared_axis else (0, self.sizes[axis])
        return f"for (int64_t i{axis} = {first}; i{axis} < {end}; i{axis}++) "

    def headers(self, axes: list[int]) -> str:
        return "".join(map(self.header, axes))

    def text(self, expression: Expression, lines: dict[str, str]) -> str:
        """C for its value. `lines` gets the variables that this needs, by their definitions."""
        if isinstance(expression, Array):
            at = self.arrays.index(expression)
            terms = [f"{strides[at]} * i{axis}" for axis, strides in enumerate(self.strides) if strides[at]]
            return f"a{at}[{' + '.join(terms) or 0}]"
        operands = [self.text(operand, lines) for operand in expression.operands]
        # Both sides of a choice are loaded first, because a load that might not happen cannot be vectorised.
        operands = [
            self._named(operand, text, lines) if isinstance(operand, Array) and not is_address else text
            for position, (operand, text) in enumerate(zip(expression.operands, operands, strict=True))
            for is_address in [f"&{{{position}}}" in expression.template]
        ]
        return self._named(expression, expression.template.format(*operands), lines)

    def _named(self, expression: Expression, text: str, lines: dict[str, str]) -> str:
        return lines.setdefault(f"const {C_TYPES[expression.dtype]} {{}} = {text};", f"v{len(lines)}")

    def statement(self, template: str, *expressions: Expression) -> str:
        lines: dict[str, str] = {}
        texts = [self.text(expression, lines) for expression in expressions]
        return f"{{ {' '.join(line.format(name) for line, name in lines.items())} {template.format(*texts)}; }}"

    def loop(self, body: str) -> Loop:
        # GCC trusts `restrict` only on parameters.
        parameters = "".join(f"{C_TYPES[array.dtype]} *restrict a{i}, " for i, array in enumerate(self.arrays))
        arguments = "".join(f"p[{i}], " for i in range(len(self.arrays)))
        source = f"LOOP(({parameters}int64_t begin, int64_t end), ({arguments}begin, end)) {{\n{body}\n}}"
        return Loop(source, self.arrays, 1 if self.shared_axis is None else self.sizes[self.shared_axis])


def assignment(target: Expression, value: Expression, adds: bool) -> Loop:
    """The target is an array, or a lookup in one."""
    written, *places = arrays_in(target)
    sign = "+=" if adds else "="
    order = natural_order(written if not places else Formula("", (written, value), value.shape, value.dtype))
    nest = _Nest([written, *places, *arrays_in(value)], value.shape, order)
    if isinstance(target, Formula):
        # Two places may be the same, so only an innermost loop that leaves them alone can be vectorised.
        statement = nest.statement(f"{LOOKUP} {sign} {{2}}", *target.operands, value)
        is_independent = bool(nest.sizes) and not any(nest.strides[-1][1 : 1 + len(places)])
        is_independent = is_independent and bool(nest.strides[-1][0])
    else:
        statement = nest.statement(f"{{0}} {sign} {{1}}", target, value)
        is_independent = bool(nest.sizes) and "checked(" not in statement
        nest.shared_axis = 0 if is_independent and value.size > _MOST_ON_THE_STACK else None
    axes = list(range(len(nest.sizes)))
    return nest.loop(
        nest.headers(axes[:-1]) + "{ " + _SIMD * is_independent + nest.headers(axes[-1:]) + statement + " }"
    )


def reduction(kind: str, target: Array, value: Expression) -> Loop:
    """The target is broadcast along the axes that are reduced."""
    nest = _Nest([target, *arrays_in(value)], value.shape, natural_order(value))
    kept = [axis for axis, strides in enumerate(nest.strides) if strides[0]]
    reduced = [axis for axis, strides in enumerate(nest.strides) if not strides[0]]
    if not reduced:
        return assignment(target, value, adds=False)
    ctype, inner = C_TYPES[value.dtype], len(nest.sizes) - 1
    result = nest.text(target, {})
    lowest = "-INFINITY" if value.dtype.is_floating_point else "INT64_MIN"
    first = {"sum": "0", "max": lowest, "min": "INFINITY" if value.dtype.is_floating_point else "INT64_MAX"}[kind]
    ctype = ctype if value.dtype.is_floating_point else "int64_t"

    def into(total: str) -> str:
        return nest.statement(f"{total} = {_COMBINED[kind].format(total, '{0}')}", value)

    if inner in kept:
        kept.pop()
        is_short = nest.sizes[inner] <= _MOST_ON_THE_STACK
        total, across = f"totals[i{inner}]" if is_short else result, _SIMD + nest.header(inner)
        body = f"{across}{total} = {first};\n{nest.headers(reduced)}{{ {across}{into(total)} }}\n"
        if is_short:
            body = f"{ctype} totals[{nest.sizes[inner]}];\n{body}{across}{result} = {total};"
    else:
        size = nest.sizes[inner]
        whole = size - size % _PARTIAL_SUMS
        lanes = f"for (int lane = 0; lane < {_PARTIAL_SUMS}; lane++) "
        in_vectors = f"for (int64_t j = 0; j < {whole}; j += {_PARTIAL_SUMS}) {{ {_SIMD}{lanes}"
        in_vectors += f"{{ const int64_t i{inner} = j + lane; {into('totals[lane]')} }} }}\n"
        rest = f"for (int64_t i{inner} = {whole}; i{inner} < {size}; i{inner}++) {into('total')}\n"
        body = f"{ctype} totals[{_PARTIAL_SUMS}], total = {first};\n{lanes}totals[lane] = {first};\n"
        body += f"{nest.headers(reduced[:-1])}{{\n{in_vectors * bool(whole)}{rest * (whole < size)}}}\n"
        body += f"{lanes}total = {_COMBINED[kind].format('total', 'totals[lane]')};\n" * bool(whole)
        body += f"{result} = total;"
    nest.shared_axis = kept[0] if kept else None
    return nest.loop(f"{nest.headers(kept)}{{\n{body}\n}}")
