"""A profile, shown to people."""
