"""The <answer> tags that several tasks ask for."""


def last_answer(text: str) -> tuple[int, str] | None:
    """Where the last whole <answer>...</answer> starts, and what it holds."""
    start = text.rfind("<answer>", 0, max(text.rfind("</answer>"), 0))
    return None if start < 0 else (start, text[start + len("<answer>") : text.index("</answer>", start)].strip())
