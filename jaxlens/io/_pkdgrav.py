"""Read the numbers in a pkdgrav3 parameter file, which is Python, without running it."""

import ast
import math
import operator
from pathlib import Path
from typing import Any

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_FUNCTIONS = ("sqrt", "exp", "log", "log10", "sin", "cos", "tan", "acos", "asin", "atan")


class Parameters:
    """The settings of a parameter file.

    Only a plain assignment of arithmetic on numbers and earlier settings is
    understood. Anything else is an error if, and only if, its value is asked for.
    """

    def __init__(self, path: Path, content: bytes) -> None:
        self.path = path
        self._values: dict[str, float] = {}
        self._lines: dict[str, int] = {}
        try:
            statements = ast.parse(content).body
        except (SyntaxError, ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not a pkdgrav3 parameter file: {error}") from error
        for statement in statements:
            match statement:
                case ast.Assign(targets=[ast.Name()], value=expression):
                    try:
                        value = self._evaluate(expression)
                    except (ArithmeticError, KeyError, ValueError, RecursionError):
                        value = math.nan
                case _:
                    value = math.nan
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    self._values[node.id], self._lines[node.id] = value, node.lineno

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def number(self, name: str, default: float | None = None) -> float:
        """The value of a setting, which must be there unless it has a default."""
        if name not in self:
            if default is None:
                raise ValueError(f"{self.path} does not set {name}")
            return default
        if not math.isfinite(self._values[name]):
            raise ValueError(
                f"{self.path}, line {self._lines[name]}: {name} must be set to a "
                "finite number, or to plain arithmetic"
            )
        return self._values[name]

    def _evaluate(self, node: ast.expr) -> float:
        match node:
            case ast.Constant(value=int(value) | float(value)):
                return float(value)
            case ast.Name(id=name):
                return self._values[name]
            case ast.Attribute(value=ast.Name(id="math"), attr="pi"):
                return math.pi
            case ast.UnaryOp(op=op, operand=operand):
                return _OPERATORS[type(op)](self._evaluate(operand))
            case ast.BinOp(left=left, op=op, right=right):
                return _OPERATORS[type(op)](self._evaluate(left), self._evaluate(right))
            case ast.Call(
                func=ast.Attribute(value=ast.Name(id="math"), attr=name),
                args=[argument],
                keywords=[],
            ) if name in _FUNCTIONS:
                return getattr(math, name)(self._evaluate(argument))
        return math.nan
