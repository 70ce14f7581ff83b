"""The database, the cost summary and the HTML report."""
