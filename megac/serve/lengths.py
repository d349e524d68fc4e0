"""Tell that a text is too long without tokenising all of it."""

from typing import Any

PIECE = 1 << 15  # characters that are counted at a time
_SEAM = 64  # more tokens than a cut between two pieces can add


def surely_more(tokenizer: Any, text: str, tokens: int) -> bool:
    """Whether the text has more tokens than this. It may miss a text that has only a few more.

    A tokenizer takes hundreds of bytes for each character, so the text is counted piece by piece. A cut changes only
    the tokens near it, and the last piece is left to the exact count that follows.
    """
    count = 0
    for end in range(PIECE, len(text), PIECE):
        count += max(0, len(tokenizer(text[end - PIECE : end], add_special_tokens=False).input_ids) - _SEAM)
        if count > tokens:
            return True
    return False
