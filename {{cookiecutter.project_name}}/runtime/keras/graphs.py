"""tf.function, with the choice of graph made by the batch alone.

TensorFlow loosens a graph's shapes by what it has seen so far. A resumed run has seen less, so it
would take other graphs, which may round differently.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


class Graphs:
    def __init__(self, function: Callable[..., Any], lengths_vary: bool) -> None:
        self.function, self.lengths_vary = tf.function(function, autograph=False), lengths_vary
        self.traced: dict[str, Any] = {}

    def __call__(self, batch: Any, *others: Any) -> Any:
        specs = None if batch is None else tf.nest.map_structure(self._spec, batch)
        key = f"{specs} {[each is None for each in others]}"
        if key not in self.traced:
            self.traced[key] = self.function.get_concrete_function(specs, *others)
        return self.traced[key](batch, *others)

    def kinds_of_operation(self) -> set[str]:
        return {step.type for each in self.traced.values() for step in each.graph.get_operations()}

    def _spec(self, tensor: tf.Tensor) -> tf.TensorSpec:
        shape = tensor.shape.as_list()
        open_axes = max(2, len(shape) - 1) if self.lengths_vary else 1
        sizes = [None if axis < open_axes else size for axis, size in enumerate(shape)]
        return tf.TensorSpec(sizes, tensor.dtype)
