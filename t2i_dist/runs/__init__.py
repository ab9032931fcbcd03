"""What a run stores: its folder's names, its recipe, checkpoints and the model file."""
