"""Passes over choreography."""
