"""Training low-rank adapters over frozen 4-bit weights."""
