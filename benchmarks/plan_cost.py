"""What the plan costs a worker at each step, as the data set and the number of workers grow."""

import itertools
import os
import sys
import time
import tracemalloc

import numpy as np

from turns import spread

PER_WORKER, STEPS, TURNS = 32, 200, 7
SIZES = list(itertools.product([10**5, 1_281_167, 10**8], [1, 8, 1024]))


def main() -> None:
    sys.path.insert(0, os.getcwd())  # the generated project
    from runtime.plan import Plan

    plans = {(n, workers): Plan(n, PER_WORKER * workers, seed=0, epochs=90) for n, workers in SIZES}
    microseconds: dict[tuple[int, int], list[float]] = {size: [] for size in SIZES}
    for _, (size, plan) in itertools.product(range(TURNS), plans.items()):
        steps, workers = np.linspace(1, plan.last_step, STEPS).astype(int).tolist(), size[1]
        started = time.process_time()
        for step in steps:
            plan.share(step, step % workers, workers)
        microseconds[size].append(1e6 * (time.process_time() - started) / STEPS)
    for (samples, workers), plan in plans.items():
        tracemalloc.start()
        plan.share(1, workers - 1, workers)
        kilobytes = tracemalloc.get_traced_memory()[1] / 1000
        tracemalloc.stop()
        cost = spread(microseconds[samples, workers], ".0f")
        print(f"{samples:>11,} samples, {workers:4} workers: {cost} µs, {kilobytes:.0f} KB")

    plan, last = plans[SIZES[-1]], plans[SIZES[-1]].last_step
    for step in (1, last):
        ids = np.concatenate([plan.share(step, rank, 1024).ids for rank in range(1024)])
        same = np.array_equal(ids, plan.share(step, 0, 1).ids)
        print(f"Step {step:,}: 1,024 workers take {len(set(ids)):,} samples; as one would: {same}")


if __name__ == "__main__":
    main()
