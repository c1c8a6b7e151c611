"""A user's own images, from a folder to a verdict. It is imported only when --data is a path."""
