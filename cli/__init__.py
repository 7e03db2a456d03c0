"""Parses, calls the runtime, prints. The runtime is imported late, so that --help is quick."""
