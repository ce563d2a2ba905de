"""What each kind of fusion could do and at what cost, and the engine programs that do it."""
