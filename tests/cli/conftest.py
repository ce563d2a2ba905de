import attrs
import numpy as np
import pytest

import kohaku_ir as kir


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty current folder with a small model, `model.kir`, and an input for it, `x.npy`."""
    monkeypatch.chdir(tmp_path)
    for name, value in attrs.asdict(kir.limits).items():
        monkeypatch.setattr(kir.limits, name, value)
    rng = np.random.default_rng(0)
    b = kir.Builder()
    x = b.input("x", (8, 32))
    with b.layer("[bold]dense</script>"):
        y = b.matmul(x, b.add(b.constant(rng.standard_normal((32, 32))), 1.0))
    b.finish({"y": b.relu(y)}).save("model.kir")
    np.save("x.npy", rng.standard_normal((8, 32)))
    return tmp_path
