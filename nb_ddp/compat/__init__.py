"""What nb_ddp assumes of accelerators, frameworks and torch's private names, and its patches."""
