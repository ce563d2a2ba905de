import gc


def pytest_collection_finish():
    # Otherwise every full collection walks all of torch and transformers again.
    gc.freeze()
