"""What a checkpoint holds of a PyTorch run."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from runtime.errors import Refusal
from runtime.pytorch.trainer import Trainer


def to_array(value: Any) -> tuple[NDArray[Any], Any] | None:
    if not isinstance(value, Tensor):
        return None
    copy = value.detach().to("cpu", copy=True)  # in its own layout, which is the quickest
    is_bf16 = copy.dtype == torch.bfloat16  # NumPy has no such type
    return (copy.float() if is_bf16 else copy).numpy(), str(value.dtype).removeprefix("torch.")


def from_array(array: NDArray[Any], dtype: str) -> Tensor:
    return torch.from_numpy(array).to(getattr(torch, dtype))


def capture(trainer: Trainer) -> dict[str, Any]:
    return {
        "weights": trainer.model.state_dict(),
        "optimizer": trainer.optimizer.state_dict(),
        "first_settings": trainer.first_settings,
        "loss_scale": trainer.scaler.state_dict(),
        # What hooks may have changed.
        "follows_schedule": trainer.rates_set is not None,
        "trainable": [each.requires_grad for each in trainer.model.parameters()],
        "modes": {name: module.training for name, module in trainer.model.named_modules()},
    }


def restore(trainer: Trainer, state: dict[str, Any]) -> None:
    model, optimizer = trainer.model, trainer.optimizer
    model.load_state_dict(state["weights"])
    for name, module in model.named_modules():
        module.training = state["modes"].get(name, module.training)
    for parameter, trainable in zip(model.parameters(), state["trainable"], strict=True):
        parameter.requires_grad_(trainable)
    trainer.follow_changes()

    def layout(groups: list[dict[str, Any]]) -> list[tuple[int, set[str]]]:
        return [(len(group["params"]), set(group) & set(optimizer.defaults)) for group in groups]

    if layout(state["optimizer"]["param_groups"]) != layout(optimizer.param_groups):
        raise Refusal(
            "The checkpoint is from another optimizer, or one with other groups of parameters. "
            "Change that back, or start a new run with --weights."
        )
    optimizer.load_state_dict(state["optimizer"])
    # What the flags or the code have changed since then wins over the checkpoint.
    settings = zip(
        optimizer.param_groups, trainer.first_settings, state["first_settings"], strict=True
    )
    for group, now, then in settings:
        group.update({name: value for name, value in now.items() if value != then.get(name)})
    # A fused optimizer takes for granted that its state is laid out like the parameter.
    for weight, values in optimizer.state.items():
        for name, value in values.items():
            if isinstance(value, Tensor) and value.dim() and value.shape == weight.shape:
                values[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
    trainer.rates_set = trainer.rates() if state["follows_schedule"] else None
    if state["loss_scale"] and trainer.scaler.is_enabled():
        trainer.scaler.load_state_dict(state["loss_scale"])
