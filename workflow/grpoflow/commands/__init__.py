"""The work behind each `grpoflow` command. `cli.py` holds their arguments and help."""
