"""What programs reach for inside `popart`."""
