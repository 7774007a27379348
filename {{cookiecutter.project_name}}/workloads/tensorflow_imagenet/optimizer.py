"""The SGD of the recipe.

Keras's own keeps the learning rate inside the velocity, so each change of the rate takes effect
late, and its weight decay goes past the momentum.
"""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from runtime.imagenet.recipes import MOMENTUM, WEIGHT_DECAY


class NesterovSGD(keras.optimizers.Optimizer):
    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self.velocities = [self.add_variable_from_reference(each, "velocity") for each in variables]
        self.decays = [
            0.0 if each.name in ("gamma", "beta") else WEIGHT_DECAY for each in variables
        ]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index = self._get_variable_index(variable)
        if self.decays[index]:
            gradient = gradient + self.decays[index] * variable
        velocity = MOMENTUM * self.velocities[index] + gradient
        self.assign(self.velocities[index], velocity)
        rate = ops.cast(learning_rate, variable.dtype)
        self.assign_sub(variable, rate * (gradient + MOMENTUM * velocity))
