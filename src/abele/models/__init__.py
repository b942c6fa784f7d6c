"""Language models: their architectures, loading and generation."""
