"""The ops of each level: `tensor.*`, `phase.*` and `choreo.*`."""
