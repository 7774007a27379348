import torch
from torch import nn

import cases
import runtime.options  # noqa: F401 (tells `inv submit` that this script suits both strategies)
from runtime.pytorch import loop
from workloads.pytorch_experiment import train as starter


class Linear(nn.Module):
    def __init__(self, normalize):
        super().__init__()
        self.norm = nn.BatchNorm1d(4, eps=1e-3, affine=False) if normalize else nn.Identity()
        self.dense = nn.Linear(4, 3)
        self.unused = nn.Parameter(torch.ones(2))
        nn.init.zeros_(self.dense.weight)
        nn.init.zeros_(self.dense.bias)

    def forward(self, inputs):
        return self.dense(self.norm(inputs["features"]))


def train(options):
    hooks = {
        "stop": {"after_step": lambda model, step, logs: options.rank == 1 and step == 3},
        "hooks": {"after_epoch": lambda model, epoch, logs: logs["val_loss"] > 0 and epoch == 2},
    }
    loop.train(
        options,
        cases.load_data,
        lambda data, options: Linear(options.case == "batch_statistics"),
        lambda model, options: torch.optim.SGD(model.parameters(), options.learning_rate),
        loss=starter.loss,
        metrics={"accuracy": starter.accuracy},
        **hooks.get(options.case, {}),
    )


cases.run_cases(loop, starter, train)
