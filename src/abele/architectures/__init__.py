"""The families of language models, one file each, and the layers that they share."""
