"""Each mode in one place: its policy, its attention back end and its work between steps."""
