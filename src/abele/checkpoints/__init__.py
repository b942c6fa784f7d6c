"""Opening a model from its files, in a folder or on the hub."""
