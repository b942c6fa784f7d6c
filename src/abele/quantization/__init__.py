"""How matrices are stored in few bits, and the folder that holds a quantised model."""
