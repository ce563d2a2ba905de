import pytest


@pytest.fixture(params=["reference", "cpu", "interp", "tpu"])
def target(request):
    return request.param
