"""The proof that a choreography cannot hang or race, and its independent re-check."""
