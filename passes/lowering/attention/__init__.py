"""The fusion that attends to the filled part of a cache."""
