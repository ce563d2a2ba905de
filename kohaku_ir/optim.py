"""Optimizers for `kir.training_step`. Their arguments mean what they mean in `torch.optim`."""

from kohaku_ir.training.optimizers import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW"]
