"""Clusters copy a result into the layout of an operand, and can apply a ReLU on the way."""
