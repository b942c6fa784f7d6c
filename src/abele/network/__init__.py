"""An architecture with its weights, as the stages of one forward pass."""
