import gc


def pytest_collection_finish():
    # Otherwise every full collection walks all of torch and transformers again.
    gc.freeze()
    # At the default threshold, collections take a twelfth of the tests' time.
    gc.set_threshold(100_000)
