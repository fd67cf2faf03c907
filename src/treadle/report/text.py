"""Values as people read them, on a page or in a terminal."""

import unicodedata

ABSENT = "-"
# Controls, lone surrogates from undecodable file names, line breaks, and marks that reorder text.
_UNSAFE = ("Cc", "Cs", "Cn", "Zl", "Zp", "Cf")


def printable(text: object) -> str:
    r"""Spell out the characters that could steer a terminal or break a file.

    >>> print(printable("größe\x1b[2J\n"))
    größe\x1b[2J\n
    """
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in _UNSAFE else character
        for character in str(text)
    )


def shown(value: object) -> str:
    """Give a value as short text, with numbers to four digits.

    >>> [shown(value) for value in (0.123456, 3e-05, 12000, 12345.6, None)]
    ['0.1235', '3e-05', '12,000', '12,346', '-']
    """
    if value is None:
        return ABSENT
    if type(value) is int or (isinstance(value, float) and 1e3 <= abs(value) < 1e9):
        return f"{value:,.0f}"
    return f"{value:.4g}" if isinstance(value, float) else printable(value)


def duration(seconds: float) -> str:
    """Give a length of time in the unit that suits it.

    >>> duration(0.25), duration(200), duration(9000)
    ('0.25 s', '3.3 min', '2.5 h')
    """
    if seconds < 100:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
