"""More than one device: the ranks of one model, and replicas of an engine."""
