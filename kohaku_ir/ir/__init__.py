"""Ops, modules, the rewriter and the verifier: the parts that every dialect shares."""
