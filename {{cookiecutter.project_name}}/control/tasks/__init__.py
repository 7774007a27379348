"""The `inv` tasks. Each module here has a `namespace`; delete a file, and its tasks are gone."""
