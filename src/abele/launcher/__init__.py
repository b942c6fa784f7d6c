"""Running one script as several instances, on this machine or on many."""
