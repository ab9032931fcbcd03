"""From a model file and prompts to images."""
