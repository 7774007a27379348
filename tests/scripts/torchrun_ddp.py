"""DistributedDataParallel, for torchrun."""

import numpy as np
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for features in torch.randn(24, 8, 4):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(features)[:, 0], features.sum(dim=1)).backward()
    optimizer.step()
np.save(f"outputs/weights-{dist.get_rank()}.npy", model.module.weight.detach().numpy())
dist.destroy_process_group()
