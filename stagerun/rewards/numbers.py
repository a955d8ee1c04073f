"""The number that a completion gives as its answer, and the one that its row expects."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

# Japanese, Chinese, Korean and Thai put no space between a word and a number.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\u0e01-\u0e4f"
# In this order, these turn LaTeX and typography into plain text.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"[\u2212\u2013\uff0d]": "-",
        f"[{_UNSPACED}]+": r" \g<0> ",
        r"(?<=\d)(?=\\(?:text|mathrm|mbox)\s?\{[a-zA-Z])": " ",
        r"\{([,.])\}": r"\1",
        r",\\! ?": ",",
        r"(?<=\d)(?:\\[,;: ]|[~\u00a0\u2009\u202f])(?=\d{3}(?!\d))": ",",
        r"\\!|\\?\$|[€£¥]|\\(?:left|right|displaystyle)(?![a-z])|\*\*(?!\d)|(?<!\d)\*\*": "",
        r"\\[,;: ()\[\]]|\\q?quad|~": " ",
        r"\\%": "%",
        r"\^\s?(?:\\circ|\{\\circ\})": "°",
        r"\\(?:(?:text|math)(?:bf|rm|it|normal)?|mbox)\s?\{([^{}]*)\}": r"\1",
        r"\\[dtc]?frac\s?(\d|\{[^{}]*\})\s?(\d|\{[^{}]*\})": r"\\frac{\1}{\2}",
        r"\\frac\{\{([^{}]*)\}\}": r"\\frac{\1}",
        r"(\\frac\{[^{}]*\})\{\{([^{}]*)\}\}": r"\1{\2}",
        # A unit's exponent is no answer.
        r"\b([cdkm]?m|in|ft|yd|mi|s|units?|(?:centi|kilo)?met(?:er|re)s|inches|feet)\s?\^\{?[23]\}?": r"\1",
    }.items()
]
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_DIGITS = r"(?:(?:(?!0)\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
# A dash after a number or a word is no sign, as in 5-3.
_NUMBER = re.compile(
    rf"""(?P<sign>(?<![\w)}}])-|\A\s*-\s|(?<==\s)-\s)?
    (?:
        (?:(?P<whole>\d+)\ ?)?\\frac\{{\ ?(?P<top>-?{_DIGITS})\ ?\}}\{{\ ?(?P<bottom>-?{_DIGITS})\ ?\}}
      | (?:(?P<units>\d+)\ (?=\d\d?/\d))?(?P<dividend>{_DIGITS})\ ?/\ ?(?P<divisor>-?{_DIGITS})
      | (?P<digits>{_DIGITS})
        (?:(?:[eE]|\ ?(?:\\times|\\cdot|[x*\u00d7])\ ?10\^)\{{?(?P<exponent>[-+]?\d{{1,3}})(?!\d)\}}?)?
    )
    (?P<percent>\ ?(?:%|percent\b))?""",
    re.VERBOSE,
)
# What shows that a number is only a part of a formula, when it comes just before or after.
_FORMULA_BEFORE = re.compile(
    r"(?:[\^_√]|\\(?:sqrt|log|ln|sin|cos|tan|overline|bar|[dtc]?frac)|[})][{/]|[a-zπ]/"
    r"|[\w})] ?(?:\+|\\pm))[ {(]*\Z"
)
_FORMULA_AFTER = re.compile(r" ?(?:[\^√π]|\\(?:sqrt|pi|log|ln|sin|cos|tan)|\}\{)|[ixyz]\b(?! [a-z]{2})")
# What shows that it is the last of several, as in a list, a range, a ratio or a date.
_SEVERAL_BEFORE = re.compile(
    r"(?:[\d)}%] ?(?:[-,;:&*/\u00d7]|\\times|\\cdot|,? (?:or|and|to))"
    r"|\d[. ]|\d ?(?:,|,? +(?:or|and)) +[a-z] ?=|\d +[或和到至]|\b(?:sqrt|log|ln|sin|cos|tan))[ (]*\Z"
)
_WORD = rf"(?<![\\\w])(?:[^\W\d_]{{2,}}(?:['\u2019][a-z]+)?|[{_UNSPACED}])"
# A number stands alone if only these lie between it and the words, or the equals sign, before it.
_CLAUSE_END = re.compile(rf"{_WORD}(?: a )?|(?<![<>!])=|≈|\\approx|\n|[.:!?]\s|[。\uff1a]")
_LEAD = re.compile(r"""(?:[\s:,"'`*#+({\[₹₩\uff0c]|[A-E]\)|A:|\\(?:bf|boldsymbol|[lL]arge)\b)*""")
# And these between it and the words after it. A letter that is no unit is a variable.
_TAIL = re.compile(
    rf"""(?:st|nd|rd|th|[ap]m|[kcm]m|[km]g|m[lLs]|ft|in|lbs?|oz|mph|hrs?|min|sec|°\ ?[CF]?)?
    (?:
        [\s.,;:?"'`*)\]}}¢。✅\uff0c\uff01]*(?:\Z|\\end|</\w+>)
      | [.,;:"'*)\]}}]*[\s。\uff0c]+\(?
        (?:{_WORD}|[aAI]\ [a-z]{{2}}|[A-E]\)|[ap]\.m|o'clock|[ghlmstACFJKLNVW]\b)
      | [-/][a-z]{{3}}
    )""",
    re.VERBOSE,
)
_CONTEXT = 16
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(\{?)")
_MARKED_LINE = re.compile(r"(?<!#)####(.*)")


class Number(NamedTuple):
    value: Fraction
    is_percentage: bool = False

    def matches(self, other: "Number") -> bool:
        """50% is 50 to one data set, and 0.5 to another."""
        share = self.value / (100 if self.is_percentage else 1)
        return self.value == other.value or share == other.value / (100 if other.is_percentage else 1)


def final_number(text: str, must_stand_alone: bool = False) -> Number | None:
    """That of the last box, or of a line such as `#### 7`, or else the last. A formula gives None."""
    if (boxed := _last_box(text)) is not None:
        return _last_number(_plain_text(boxed), True)
    for line in reversed(_MARKED_LINE.findall(text)):
        # Markdown's headings start like that too.
        if _NUMBER.fullmatch(line := _plain_text(line).strip(" .\r")):
            return _last_number(line, True)
    return _last_number(_plain_text(text), must_stand_alone)


def number_in(value: Any) -> Number | None:
    """The one that a cell has as its right answer."""
    if isinstance(value, list):
        numbers = set(map(number_in, value))
        return numbers.pop() if len(numbers) == 1 else None
    if type(value) in (int, float, Decimal):
        number = Decimal(str(value))
        return Number(Fraction(number)) if number.is_finite() else None
    return final_number(value, must_stand_alone=True) if isinstance(value, str) else None


def _last_box(text: str) -> str | None:
    """A box does not count if it is cut off, or empty, as where a completion repeats its instructions."""
    end = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        rest, end, depth = text[box.end() : end], box.start(), 1
        if not box[1]:
            return re.split(r"[$\n]", rest)[0]
        for brace in re.finditer(r"[{}]", rest):
            if not (depth := depth + (1 if brace[0] == "{" else -1)):
                if content := rest[: brace.start()].strip():
                    return content
                break
    return None


def _plain_text(text: str) -> str:
    text = _VULGAR_FRACTION.sub(
        lambda it: "\\frac{" + unicodedata.normalize("NFKD", it[0]).replace("\u2044", "}{") + "}", text
    )
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def _last_number(text: str, must_stand_alone: bool) -> Number | None:
    if not (matches := list(_NUMBER.finditer(text))):
        return None
    found = matches[-1]
    before = text[max(0, found.start() - _CONTEXT) : found.start()]
    if _FORMULA_BEFORE.search(before) or _FORMULA_AFTER.match(text, found.end()):
        return None
    if must_stand_alone and (_SEVERAL_BEFORE.search(before) or not _stands_alone(text, found)):
        return None
    if found["digits"]:
        value = _value(found["digits"]) * Fraction(10) ** int(found["exponent"] or 0)
    elif bottom := _value(found["bottom"] or found["divisor"]):
        value = _value(found["top"] or found["dividend"]) / bottom
        if 0 < value < 1:
            value += _value(found["whole"] or found["units"] or "0")
        elif found["whole"]:
            return None
    else:
        return None
    return Number(-value if found["sign"] else value, bool(found["percent"]))


def _stands_alone(text: str, number: re.Match[str]) -> bool:
    before, after = text[: number.start()], text[number.end() :]
    lead = _CLAUSE_END.split(before)[-1]
    # (1,100) is a point or an interval.
    if not _LEAD.fullmatch(lead) or ("," in number[0] and lead.rstrip().endswith(("(", "["))):
        return False
    # Only in a sentence is it no factorial.
    if after.startswith("!") and re.search(_WORD, before):
        after = after.lstrip("!")
    return bool(_TAIL.match(after))


def _value(digits: str) -> Fraction:
    # Unlike int, Decimal takes any number of digits.
    return Fraction(Decimal(digits.replace(",", "")))
