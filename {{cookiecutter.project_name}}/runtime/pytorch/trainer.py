"""One optimizer step, and one scoring step, on this worker's share of a batch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from runtime.errors import Refusal
from runtime.metrics import check_per_sample
from runtime.plan import Share, derive_seed
from runtime.pytorch.device import Device
from runtime.pytorch.strategies import Strategy, copy_from_rank_0
from runtime.team import Floats

PerSample = Callable[[Any, Any], Tensor]  # (outputs, targets) -> a value for each sample
Batches = list[tuple[Any, Any]]  # a share's micro-batches of (inputs, targets)


@dataclass(frozen=True)
class Objective:
    loss: PerSample
    metrics: Mapping[str, PerSample] = field(default_factory=dict)
    prepare: Callable[[Any], Any] | None = None  # changes the inputs, on the device


class Trainer:
    def __init__(
        self,
        model: nn.Module,
        build_optimizer: Callable[[nn.Module], Optimizer],
        objective: Objective,
        strategy: Strategy,
        device: Device,
        seed: int = 0,
        max_gradient_norm: float | None = None,
    ) -> None:
        self.model, self.objective = model.to(device.place), objective
        self.strategy, self.device = strategy, device
        self.seed, self.max_gradient_norm = seed, max_gradient_norm
        for parameter in model.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.to(memory_format=torch.channels_last)
        copy_from_rank_0(strategy, [*model.parameters(), *model.buffers()])

        self.optimizer = build_optimizer(model)
        optimized = {id(each) for group in self.optimizer.param_groups for each in group["params"]}
        if optimized - {id(each) for each in model.parameters()}:
            raise Refusal(
                "The optimizer has parameters that are not the model's, and their gradients would "
                "not be summed over the workers. Make them attributes of the model."
            )
        self.base_rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.gradients = strategy.sum_gradients_of(model)
        self.scaler = torch.amp.GradScaler(device.place.type, enabled=device.precision == "fp16")
        self.scaler.scale(self._empty_row())  # sets the scaler up on workers that start idle

    def scale_learning_rate(self, factor: float) -> float:
        for group, base_rate in zip(self.optimizer.param_groups, self.base_rates, strict=True):
            group["lr"] = base_rate * factor
        return self.base_rates[0] * factor

    def step(self, share: Share, batches: Batches) -> Tensor:
        """Returns the sums of the loss and of each metric, without waiting for the device."""
        self.device.seed(derive_seed(self.seed, "step", share.step, self.strategy.rank))
        self.optimizer.zero_grad(set_to_none=False)
        row = self._empty_row()
        for number, batch in enumerate(batches, start=1):
            with self.gradients.backward_pass(last=number == len(batches)):
                sums = self._sums(self.gradients.forward, batch)
                # Divided by the whole batch, so that the sum over the workers is its mean.
                self.scaler.scale(sums[0] / share.batch_size).backward()
            row += torch.stack(sums).detach()
        if not batches:
            self.gradients.join_without_samples()
        self.gradients.wait()
        if self.max_gradient_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.max_gradient_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return row

    @torch.no_grad()
    def score(self, batch: tuple[Any, Any]) -> Tensor:
        return torch.stack(self._sums(self.model, batch))

    @contextmanager
    def scoring(self) -> Iterator[None]:
        # Model.train() would also wake the layers that its owner keeps in evaluation mode.
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        yield
        for module, training in modes:
            module.training = training

    def share_batch_statistics(self) -> None:
        """Each worker has kept its own. Rank 0's are the ones that are scored and saved."""
        copy_from_rank_0(self.strategy, self.model.buffers())

    @torch.no_grad()
    def magnitudes(self) -> dict[str, float]:
        statistics = [item for item in self.model.named_buffers() if "running_" in item[0]]
        weights = dict([*self.model.named_parameters(), *statistics])
        sums = torch.stack([weight.abs().sum(dtype=torch.float64) for weight in weights.values()])
        return dict(zip(weights, sums.tolist(), strict=True))

    def _sums(self, model: Callable[[Any], Any], batch: Any) -> list[Tensor]:
        inputs, targets = self.device.put(batch)
        if self.objective.prepare:
            inputs = self.objective.prepare(inputs)
        samples = len(targets) if isinstance(targets, Tensor) else None
        with self.device.autocast(), _allow_one_value(self.model, samples):
            outputs = model(inputs)
            sums = [_total("The loss", self.objective.loss(outputs, targets), samples)]
            with torch.no_grad():
                for name, metric in self.objective.metrics.items():
                    sums.append(_total(f"The metric {name!r}", metric(outputs, targets), samples))
        return sums

    def _empty_row(self) -> Tensor:
        size = 1 + len(self.objective.metrics)
        return torch.zeros(size, dtype=torch.float64, device=self.device.place)


def fetch_rows(rows: list[Tensor]) -> Floats:
    return torch.stack(rows).double().cpu().numpy()


def _total(name: str, values: Tensor, samples: int | None) -> Tensor:
    check_per_sample(name, values.shape, samples)
    return values.float().reshape(len(values), -1).mean(dim=1).sum()


@contextmanager
def _allow_one_value(model: nn.Module, samples: int | None) -> Iterator[None]:
    """An epoch may end on one sample. Where batch normalisation would then have one value per
    channel and raise an error, it uses its running statistics instead."""
    paused: list[nn.Module] = []

    def pause(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if layer.training and inputs[0].numel() == inputs[0].shape[1]:
            paused.append(layer.eval())

    layers = model.modules() if samples == 1 else ()
    hooks = [
        each.register_forward_pre_hook(pause) for each in layers if isinstance(each, _BatchNorm)
    ]
    yield
    for hook in hooks:
        hook.remove()
    for layer in paused:
        layer.train()
