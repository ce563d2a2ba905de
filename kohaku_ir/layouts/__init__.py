"""Byte orders."""
