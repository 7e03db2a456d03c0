"""Files of rows: readers, writers, progress and shards. Runs a file through an engine."""
