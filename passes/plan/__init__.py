"""The passes that decide what the host does, what is fused, and every schedule and layout."""
