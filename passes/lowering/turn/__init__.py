"""Transposes whole entries on the clusters."""
