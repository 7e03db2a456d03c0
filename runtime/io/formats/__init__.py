"""The formats beside JSONL. Their libraries are imported only for a job that needs them."""
