"""The report's sections: each gathers what the template of its name shows."""
