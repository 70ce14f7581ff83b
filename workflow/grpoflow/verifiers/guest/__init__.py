"""What runs inside the sandbox. It uses the standard library alone, and imports little so as to start quickly."""
