"""Writing a language model in the formats of other programs."""
