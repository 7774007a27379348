"""Where a model that trains in a plain loop would trip over ours."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from runtime.errors import Refusal


@contextmanager
def allow_one_value(model: nn.Module, samples: int | None, first_step: bool) -> Iterator[None]:
    """An epoch may end on one sample. Where batch normalisation would then have one value per
    channel and raise an error, it uses its running statistics instead."""
    paused: list[nn.Module] = []

    def pause(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if layer.training and inputs[0].numel() == inputs[0].shape[1]:
            if first_step:  # then it would be so at every step
                raise Refusal(
                    "Batch normalisation needs two samples at a time, and a worker has one. Raise "
                    "--batch-size or --micro-batch."
                )
            paused.append(layer.eval())

    layers = (
        [each for each in model.modules() if isinstance(each, _BatchNorm)] if samples == 1 else []
    )
    hooks = [layer.register_forward_pre_hook(pause) for layer in layers]
    # A compiled model would not notice the new hooks.
    with torch.compiler.set_stance("force_eager") if hooks else nullcontext():
        yield
    for hook in hooks:
        hook.remove()
    for layer in paused:
        layer.train()


def keep_tiny_convolutions_in_fp32(model: nn.Module) -> None:
    """On a CPU in bf16, a strided kernel that is larger than its input gets garbage as gradient."""
    paused: list[nn.Module] = []

    def pause(layer: nn.Conv2d, inputs: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        is_tiny = inputs and min(inputs[0].shape[-2:]) < max(layer.kernel_size)
        if not is_tiny or not torch.is_autocast_enabled("cpu"):
            return None
        torch.set_autocast_enabled("cpu", False)
        paused.append(layer)
        return (inputs[0].to(layer.weight.dtype),)

    def go_on(*_: object) -> None:
        if paused:
            paused.pop()
            torch.set_autocast_enabled("cpu", True)

    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and max(layer.stride) > 1:
            layer.register_forward_pre_hook(pause)
            layer.register_forward_hook(go_on)


def start_momentum_at_zero(optimizer: torch.optim.Optimizer) -> None:
    """When fp16 skips the first step, fused SGD goes on with uninitialised memory as momentum."""
    for group in optimizer.param_groups:
        if isinstance(optimizer, torch.optim.SGD) and group["fused"] and group["momentum"]:
            for weight in group["params"]:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)


@contextmanager
def explain_view_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "view size is not compatible" in str(error):
            error.add_note("Images are channels_last here. Or pass channels_last=False to train().")
        raise
