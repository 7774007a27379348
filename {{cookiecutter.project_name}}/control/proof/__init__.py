"""Short real runs of a workload, compared with each other: `inv verify` and `inv rehearse`."""
