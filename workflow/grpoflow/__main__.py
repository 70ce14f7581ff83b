"""`python -m grpoflow`, which is how a debugger or an editor starts the command."""

from grpoflow.cli import main

main()
