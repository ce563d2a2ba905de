"""Real models from Hugging Face. Offline, a test that needs one is skipped, but never in CI."""

import os

import pytest


def hub_file(repository, filename):
    """The local path of a file of a model."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return hf_hub_download(repository, filename)
    except LocalEntryNotFoundError:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{repository} is not cached, and Hugging Face cannot be reached")


def resnets(depth=18):
    """The module `examples/resnets.py`, once the weights for that depth are on disk."""
    hub_file(f"timm/resnet{depth}.a1_in1k", "model.safetensors")
    import resnets

    return resnets
