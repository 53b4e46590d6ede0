"""Pictures, clips and sound, read as a viewer or a player presents them."""
