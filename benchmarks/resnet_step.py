"""Our PyTorch ResNet-50 step under Horovod, beside a plain eager loop: on the CPU, both in fp32.

Run it with `make benchmark`. The two take turns, each in a process of its own, because our tuning
of the allocator would help the other too.
"""

import argparse
import json
import statistics
import sys
import time

from commands import inv, python

WARMUP_STEPS = 2


def time_plain_loop(batch: int, steps: int) -> float:
    import torch
    from torchvision.models import resnet50

    model = resnet50()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    images, labels = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    for step in range(WARMUP_STEPS + steps):
        if step == WARMUP_STEPS:
            start = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return batch * steps / (time.perf_counter() - start)


def time_ours(batch: int, steps: int) -> float:
    task = ["pytorch-benchmark.submit.local.synthetic", "--strategy", "horovod", "--json"]
    flags = ["--precision", "fp32", "--batch-size", batch]
    flags += ["--steps", WARMUP_STEPS + steps, "--warmup-steps", WARMUP_STEPS]
    record = json.loads(inv(*task, "--", *flags).stdout)
    return record["result"]["samples_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--steps", type=int, default=5, help="timed, in each turn")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--plain-only", action="store_true")
    options = parser.parse_args()
    if options.plain_only:
        print(time_plain_loop(options.batch, options.steps))
        return
    ratios = []
    for _ in range(options.turns):
        plain = float(python(__file__, *sys.argv[1:], "--plain-only").stdout)
        ours = time_ours(options.batch, options.steps)
        ratios.append(ours / plain)
        print(f"plain {plain:.2f}  ours {ours:.2f} images/s  {ratios[-1]:.2f}x", flush=True)
    print(f"median {statistics.median(ratios):.2f}x")


if __name__ == "__main__":
    main()
