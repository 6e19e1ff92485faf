"""What acts on a whole model, or on the process."""
