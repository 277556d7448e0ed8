"""What to train, and how."""

Training = str
