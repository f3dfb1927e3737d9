"""A call of a public kernel, as a function for `jit`, `vmap` and `grad`."""

import operator

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import nnx

import jaxlens as jl


def is_data(argument):
    """Whether users pass it through `jit`. Numbers, lists, strings and functions are constants."""
    return eqx.is_array(argument) or isinstance(argument, eqx.Module | nnx.Module)


class Case:
    """`jl.<name>(*arguments(inputs), **options)`.

    Args:
        name: A public function, or "Class.method".
        arguments: A function of `Inputs`.
        varied: The index of the argument that is mapped over and differentiated.
        keyword: The name by which the last argument is passed, if it needs one.
        gradient: Whether the result is a differentiable function of that argument.
        routine: Whether the benchmark times it by default. The rest compile slowly, and
            either share most of their program with another case or have a topic of their own.
    """

    def __init__(
        self, name, arguments, varied=0, *, keyword=None, gradient=True, routine=True, **options
    ):
        self.name, self.arguments, self.varied, self.options = name, arguments, varied, options
        self.keyword, self.gradient, self.routine = keyword, gradient, routine

    def bind(self, inputs):
        """A function of the varied argument and a list of the other data, and those two."""
        kernel, arguments = operator.attrgetter(self.name)(jl), self.arguments(inputs)
        others = [i for i, x in enumerate(arguments) if i != self.varied and is_data(x)]

        def function(varied, data):
            given = dict(zip(others, data, strict=True)) | {self.varied: varied}
            values = [given.get(i, x) for i, x in enumerate(arguments)]
            named = {self.keyword: values.pop()} if self.keyword else {}
            return kernel(*values, **named, **self.options)

        return function, arguments[self.varied], [arguments[i] for i in others]


def gradient_of(function):
    """The gradient of half the sum of squares of a bound function's results, and those."""

    def gradient(varied, data):
        floats, rest = eqx.partition(varied, eqx.is_inexact_array)

        def results(floats):
            return eqx.filter(function(eqx.combine(floats, rest), data), eqx.is_inexact_array)

        values, pull_back = jax.vjp(results, floats)
        return pull_back(jax.tree.map(jnp.conj, values))[0], values

    return gradient
