"""The layers: FP8 training, and weights that are stored as FP8."""
