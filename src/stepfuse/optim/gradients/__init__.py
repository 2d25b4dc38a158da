"""Takes gradients during backward, to apply them at once or to keep them in less memory."""
