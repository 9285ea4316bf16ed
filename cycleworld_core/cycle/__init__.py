"""The method itself, as functions of tensors and callables."""
