"""Speculative decoding by prompt lookup: guesses that a sequence goes on as it did after an earlier match.

A pass over a few sequences is bound by reading the weights, so checking some guesses in it costs little.
A guess is kept only if it is the very token that is then sampled, so results change only by rounding.
"""

import sys

MOST_TOKENS = 64
"""No batch checks more."""
LONGEST_DRAFT = 12
_LEAST_MATCH = 3


class Drafter:
    def __init__(self, tokens: list[int]) -> None:
        """`tokens` is the sequence's own list, which grows."""
        self._tokens, self._text = tokens, ""

    def draft(self, most: int, caution: int) -> list[int]:
        """The longer the match, the likelier it goes on. `caution` is how many of its tokens do not count."""
        tokens = self._tokens
        # With a character for each token, Python's string search finds n-grams, and needs no index.
        self._text += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        text, end, count = self._text, len(tokens), 0
        for length in range(_LEAST_MATCH + caution, len(text)):
            if (
                count >= min(most, LONGEST_DRAFT)
                or (start := text.rfind(text[-length:], 0, min(end, len(text) - 1))) < 0
            ):
                break
            end, count = start + length, count + 1
        # If the match is near the end, the text repeats with that period.
        return [tokens[end + at % (len(tokens) - end)] for at in range(count)]
