"""Training a LoRA for H3: its data, its loop and its records."""
