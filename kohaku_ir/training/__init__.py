"""Turns a module that computes a loss into one step of training."""

from kohaku_ir.training.step import training_step

__all__ = ["training_step"]
