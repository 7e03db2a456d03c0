"""Speed measurements of the real engine."""
