"""Leave secrets out of what a run records, since run folders, reports and logs get shared."""

import re
from collections.abc import Iterable, Iterator, Sequence

REDACTED = "<redacted>"
# These match the end of a name whose words are in lower case, with one space before each.
_SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase)| pass| pwd|secret|credentials?| authorization| auth| cookie| webhook"
    r"|( api| access| account| auth| private| secret| license| wandb| openai| comet) ?key( id)?)s?$"
)
_TOKEN_NAME = re.compile(r"( |api|auth|access)token$")
# A tokenizer's special tokens are settings like any other.
_VOCABULARY = re.compile(
    r" (pad|padding|bos|eos|eot|sos|unk|unknown|oov|sep|cls|class|mask|blank|start|end|stop|special"
    r"|image|audio|video|placeholder|prefix|suffix|first|last|next|per) token$"
)
_SECRET_TEXT = re.compile(
    r"(?<=://)[^/\s]+(?=@)"  # A URL's user and password. The user alone may be a token.
    r"|(?<=://)[^/\s:@]*:(?!\d+/)[^\s@]+(?=@)"  # A password with a slash in it.
    r"|(?<=s3://)[^/\s:@]*:[^\s@]+(?=@)"  # A bucket has no port to take it for.
    r"|(?i:(?<=[?&]sig=)|(?<=[?&]key=)|(?<=signature=)|(?<=bearer ))[^&\s\"']+"
    r"|(?<=hooks\.slack\.com/)\S+|(?<=/api/webhooks/)\S+"
    r"|\b(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-|wandb_v1_|AIza)"
    r"(?=[\w-]*[A-Za-z0-9]{20})[\w-]+"
    r"|\b(AKIA|ASIA)[A-Z0-9]{16}\b|\beyJ[\w-]+\.[\w-]+\.[\w-]+"
    r"|(?s:-----BEGIN [A-Z ]*PRIVATE KEY.*)"
)
_NAME = re.compile(r"""(?<![\w.-])([\w.-]+)["']?\s*(?:=|:(?!//))\s*""")
_VALUE = re.compile(r""""[^"]*"|'[^']*'|((Basic|Bearer|Token) )?[^\s&;}]+""")


def is_secret(name: str, value: object) -> bool:
    """Return whether a setting's name says that its value is a secret.

    >>> [is_secret(name, "x") for name in ("HF_TOKEN", "db.password", "apiKey", "pad_token")]
    [True, True, True, False]
    """
    if value is None or isinstance(value, bool):
        return False
    words = " " + " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    if _TOKEN_NAME.search(words):
        is_text = isinstance(value, str) and not re.fullmatch(r"<.*>|\[.*\]|\d{0,9}", value)
        return is_text and not _VOCABULARY.search(words)
    if words.endswith(" pass"):  # Not a `forward_pass`.
        return bool(re.fullmatch(r"( (db|user|smtp|ftp|proxy|admin))? pass", words))
    return " storage options" in words or bool(_SECRET_NAME.search(words))


def redact(text: str) -> str:
    """Return `text` without the credentials in URLs, well-known tokens and `password=...`.

    >>> redact("https://me:pw@example.org/data?token=abc&part=2")
    'https://<redacted>@example.org/data?token=<redacted>&part=2'
    """
    text = _SECRET_TEXT.sub(REDACTED, text)
    for name in reversed(list(_NAME.finditer(text))):
        value = _VALUE.match(text, name.end())
        if value and is_secret(name[1], value[0].strip("\"'")):
            text = text[: value.start()] + REDACTED + text[value.end() :]
    return text


def redact_arguments(arguments: Sequence[str], known: Iterable[str] = ()) -> Iterator[str]:
    """Yield a command's arguments without secrets, among them the `known` values.

    >>> list(redact_arguments(["--api-key", "abc", "--lr=0.1", "-p", "xyz"], known=["xyz"]))
    ['--api-key', '<redacted>', '--lr=0.1', '-p', '<redacted>']
    """
    known = set(known)
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        name, equals, value = argument.partition("=")
        is_value = previous.startswith("-") and "=" not in previous and argument[:2] != "--"
        if argument in known or (is_value and is_secret(previous, argument)):
            yield REDACTED
        elif equals and _NAME.fullmatch(f"{name}=") and (value in known or is_secret(name, value)):
            yield f"{name}={REDACTED}"
        elif argument[:1] == "-" and argument[2:] in known:  # As in -pSECRET.
            yield argument[:2] + REDACTED
        else:
            yield redact(argument)
