"""Proves that a choreography ends, and gives the same bits, under every schedule. Part of `kir.verify`."""
