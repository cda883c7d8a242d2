"""All that we assume of others: accelerators, frameworks, private names, and our patches."""
