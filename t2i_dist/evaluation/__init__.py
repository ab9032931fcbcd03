"""Feature networks, and the scores that are computed from their features."""
