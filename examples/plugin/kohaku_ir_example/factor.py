"""A tensor rewrite."""

import kohaku_ir as kir
from kohaku_ir.dialects.tensor import Add, Matmul


@kir.rule(
    kir.match(Add, kir.match(Matmul, "a", "b", only_use=True), kir.match(Matmul, "a", "c", only_use=True))
)
def common_left_factor(a: kir.Op, b: kir.Op, c: kir.Op) -> kir.Op | kir.Decline:
    if b.shape != c.shape:
        return kir.Decline(f"the right factors have the shapes {b.shape} and {c.shape}")
    return Matmul(a, Add(b, c))


@kir.register_pass("factor-matmuls")
class FactorMatmuls(kir.RewritePass):
    """Turn a @ b + a @ c into a @ (b + c), which halves the multiplies."""

    rules = (common_left_factor,)
