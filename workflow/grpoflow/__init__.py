"""Find out whether a change to GRPO training really helps, and what it cost to find out."""

from pathlib import Path

__version__ = "0.1.0"

#: The rules, profiles and default study. In a checkout these are links to the top-level folders.
BUNDLE = Path(__file__).parent / "bundle"
