"""Users' files to Arrow splits."""
