"""Text encoders, the features that they make, and the cache that spares running them."""
