"""Generates text with a causal language model, from a cache that stays on the machine."""

from kohaku_ir.decoding.causal_lm import CausalLM

__all__ = ["CausalLM"]
