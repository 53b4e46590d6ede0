"""What a model's tokens say: content, reasoning and tool calls, up to a stop string."""
