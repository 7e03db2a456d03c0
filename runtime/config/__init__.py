"""What was asked for, checked. It imports no torch."""
