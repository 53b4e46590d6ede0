"""The H3 pipeline: its files, its tokenizer, keyframes and media."""
