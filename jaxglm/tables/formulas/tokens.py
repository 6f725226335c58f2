"""Cutting a formula's text into operators, numbers, names and pieces of Python code."""

import re
from typing import Literal, NamedTuple

# A string, or a name in backticks. Brackets and operators inside one are only text.
QUOTED = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`(?P<quoted>[^`]*)`"""

_TOKEN = re.compile(r"`(?P<quoted>[^`]*)`|(?P<word>[\w.]+)|\*\*|%in%|\S")
_NUMBER = re.compile(r"[0-9]+\.?[0-9]*|\.[0-9]+")
_BRACKET = re.compile(QUOTED + r"|(?P<opening>[(\[{])|(?P<closing>[)\]}])")
_ATTRIBUTE = re.compile(r"(?:\.\w+)*")


class Token(NamedTuple):
    """A piece of a formula. A name has lost its backticks, and code its braces."""

    kind: Literal["operator", "number", "name", "code"]
    text: str


def tokenize(text: str) -> list[Token]:
    """The tokens of a formula. Brackets that group terms, and the `.`, are operators."""
    tokens = []
    end = 0
    while match := _TOKEN.search(text, end):
        end = match.end()
        if match["quoted"] is not None:
            tokens.append(Token("name", match["quoted"]))
        elif match[0] == "{":
            end = _after_brackets(text, match.start())
            tokens.append(Token("code", text[match.end() : end - 1]))
        elif match["word"] in (None, "."):
            tokens.append(Token("operator", match[0]))
        elif _NUMBER.fullmatch(match[0]):
            tokens.append(Token("number", match[0]))
        else:
            end = _after_calls(text, end)
            tokens.append(Token("code" if end > match.end() else "name", text[match.start() : end]))
    return tokens


def _after_calls(text: str, end: int) -> int:
    """The end of any calls and subscripts that start here, as in `x.clip(0, 1).abs()`."""
    while text.startswith(("(", "["), end):
        attributes = _ATTRIBUTE.match(text, _after_brackets(text, end))
        assert attributes is not None
        end = attributes.end()
    return end


def _after_brackets(text: str, start: int) -> int:
    """The end of the brackets that open at `start`."""
    depth = 0
    for match in _BRACKET.finditer(text, start):
        depth += bool(match["opening"]) - bool(match["closing"])
        if not depth:
            return match.end()
    raise SyntaxError(f"{text[start]!r} is never closed.")
