"""One batch-norm call, and the choice of what runs it."""
