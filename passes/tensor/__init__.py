"""Rewrites of tensor ops."""
