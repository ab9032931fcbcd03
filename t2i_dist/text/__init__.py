"""CLIP's text tower, and the caches that spare running it."""
