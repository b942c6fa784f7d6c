"""The workings of variable factories, and of differentiating a graph."""
