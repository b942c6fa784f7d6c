"""The weights of a model: what each is, the formats that hold them, and the files that they come from."""
