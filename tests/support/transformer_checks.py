"""What published transformers are given, and how their results are scored."""

import numpy as np

# The opening of Jane Austen's Pride and Prejudice (1813).
TEXT = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in "
    "want of a wife. However little known the feelings or views of such a man may be on his first entering a "
    "neighbourhood, this truth is so well fixed in the minds of the surrounding families, that he is "
    'considered as the rightful property of some one or other of their daughters. "My dear Mr. Bennet," said '
    'his lady to him one day, "have you heard that Netherfield Park is let at last?" Mr. Bennet replied that '
    'he had not. "But it is," returned she; "for Mrs. Long has just been here, and she told me all about '
    'it." Mr. Bennet made no answer.'
)


def language_scores(logits, exact, ids):
    """For one sequence: the mean KL from `exact`, the ratio of perplexities, and the top-1 agreement."""
    found, expected = map(_log_softmax, (logits, exact))
    following = np.arange(len(ids) - 1), ids[1:]
    return (
        (np.exp(expected) * (expected - found)).sum(-1).mean(),
        np.exp((expected[following] - found[following]).mean()),
        (found.argmax(-1) == expected.argmax(-1)).mean(),
    )


def _log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
