import torch
from torch import nn

import cases
import runtime.options  # noqa: F401 (tells `inv submit` that this script suits both strategies)
from runtime.pytorch import loop
from runtime.schedule import constant, warmup_cosine
from workloads.pytorch_experiment import train as starter


class Linear(nn.Module):
    def __init__(self, case):
        super().__init__()
        normalize = case in ("batch_statistics", *cases.STATEFUL)
        self.drop = nn.Dropout(0.3 * (case in cases.STATEFUL))
        self.norm = nn.BatchNorm1d(4, eps=1e-3, affine=False) if normalize else nn.Identity()
        self.dense = nn.Linear(4, 3)
        self.unused = nn.Parameter(torch.ones(2))
        self.always = nn.Parameter(torch.ones(1))
        nn.init.zeros_(self.dense.weight)
        nn.init.zeros_(self.dense.bias)

    def forward(self, inputs):
        return self.dense(self.drop(self.norm(inputs["features"]))) + 0 * self.always


def train(options):
    optimizers = []

    def build_optimizer(model, options):
        model.dense.requires_grad_(options.case != "hooks")
        kind = torch.optim.Adam if options.case in cases.STATEFUL else torch.optim.SGD
        optimizers.append(kind(model.parameters(), options.learning_rate))
        return optimizers[0]

    def thaw_and_slow_down(model, epoch, logs):
        model.dense.requires_grad_(True)
        optimizers[0].param_groups[0]["lr"] /= 2
        return True if epoch == 2 else "no boolean"

    hooks = {
        "stop": {"after_step": lambda model, step, logs: options.rank == 1 and step == 3},
        "hooks": {"after_epoch": thaw_and_slow_down},
    }
    loop.train(
        options,
        cases.load_data,
        lambda data, options: Linear(options.case),
        build_optimizer,
        loss=starter.loss,
        metrics={"accuracy": starter.accuracy},
        schedule=warmup_cosine if options.case in cases.STATEFUL else constant,
        **hooks.get(options.case, {}),
    )


cases.run_cases(loop, starter, train)
