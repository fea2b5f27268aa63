"""What `predict` writes besides its words: JSON Lines, annotated copies, and labels for other tools."""
