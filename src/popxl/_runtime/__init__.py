"""Running a compiled program: its state on the device, and transfers to and from the host."""
