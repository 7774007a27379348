"""Learning-rate schedules: the factor for the optimizer's own rate at a step, counted from 1."""

import math
from collections.abc import Callable

from runtime.plan import Plan

Schedule = Callable[[int, Plan], float]


def constant(step: int, plan: Plan) -> float:
    return 1.0


def warmup_cosine(step: int, plan: Plan) -> float:
    """Rise over the first 5% of the steps, then fall along a cosine towards 0."""
    warmup = math.ceil(0.05 * plan.scheduled_steps)
    if step <= warmup:
        return step / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (plan.scheduled_steps - warmup + 1))) / 2
