"""--compile-model: torch.compile for training steps. Validation and hooks use the plain model."""

from typing import Any

import torch
from torch import nn

from runtime.errors import Refusal

# Beyond its limit of 8, PyTorch would go on uncompiled. A recipe may have that many image sizes.
SHAPES_TO_COMPILE = 64


class Compiled(nn.Module):
    def __init__(self, model: nn.Module, lengths_vary: bool) -> None:
        super().__init__()
        self.model = model
        # Left to decide, PyTorch goes by the shapes so far, of which a resumed run has seen fewer.
        self._forward = torch.compile(model.__call__, dynamic=lengths_vary)
        torch._dynamo.config.recompile_limit = SHAPES_TO_COMPILE
        # Else the model's fp32 parts would get their gradients in half precision.
        torch._functorch.config.backward_pass_autocast = "off"

    def forward(self, inputs: Any) -> Any:
        try:
            return self._forward(inputs)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise Refusal(
                f"The model cannot be compiled ({str(error).splitlines()[0]}). Check that this "
                "machine has a C++ compiler, or leave out --compile-model."
            ) from error
