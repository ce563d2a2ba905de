"""The pass manager: passes, what they are given, and pipelines of them."""
