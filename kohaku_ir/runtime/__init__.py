"""Compiling for a target, and running and saving what comes of it."""
