"""What makes a rank feel like a notebook: displays, prompts, `%time` and `!command`."""
