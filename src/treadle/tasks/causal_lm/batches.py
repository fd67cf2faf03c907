"""Read a batch of token ids, and pack its sequences into fewer rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.errors import DataError

IGNORED = -100  # Hugging Face's label for a token that does not count.
OTHER_LABEL_KEYS = ("label", "label_ids", "targets", "target")


class Tokens(NamedTuple):
    """A batch as the model takes it.

    Attributes:
        ids: `(rows, length)`.
        keywords: The model's other arguments, such as `attention_mask` or `position_ids`.
        targets: `(rows, length)`: the token that each position is to predict, or `IGNORED`.
        places: If it is packed: where each position of the original batch lies in the flat rows.
    """

    ids: Tensor
    keywords: dict[str, Any]
    targets: Tensor
    places: Tensor | None = None

    def unpacked(self, values: Tensor, fill: float) -> Tensor:
        """Return one value for each position, in the original batch's shape."""
        return (
            values
            if self.places is None
            else F.pad(values.flatten(), (0, 1), value=fill)[self.places]
        )

    def select(self, rows: list[int], length: int) -> "Tokens":
        """Return the start of some rows of a batch that `is_text` and is not packed."""
        keywords = {name: value[rows, :length] for name, value in self.keywords.items()}
        return Tokens(self.ids[rows, :length], keywords, self.targets[rows, :length])

    @property
    def is_text(self) -> bool:
        """Whether the model takes nothing but the ids and their mask."""
        mask = self.keywords.get("attention_mask", self.ids)
        return self.keywords.keys() <= {"attention_mask"} and mask.shape == self.ids.shape


def split(batch: Any) -> tuple[Any, dict[str, Any], Any]:
    """Return a batch's ids, the model's other arguments, and the labels if it has any."""
    if isinstance(batch, Mapping):
        keywords = {key: value for key, value in batch.items() if value is not None}
        ids, labels = keywords.pop("input_ids", None), keywords.pop("labels", None)
        for key in OTHER_LABEL_KEYS:
            if labels is None and getattr(keywords.get(key), "shape", 0) == getattr(
                ids, "shape", 1
            ):
                labels = keywords.pop(key)
        return ids, keywords, labels
    if isinstance(batch, tuple | list) and len(batch) in (1, 2):
        ids, keywords, labels = (
            split(batch[0]) if isinstance(batch[0], Mapping) else (batch[0], {}, None)
        )
        return ids, keywords, batch[1] if len(batch) == 2 else labels
    return batch, {}, None


def read(batch: Any, shift: bool) -> Tokens:
    """Pair each position of a batch with its next token."""
    ids, keywords, labels = split(batch)
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
        found = list(batch) if ids is None and isinstance(batch, Mapping) else _describe(ids)
        raise DataError(
            "td.CausalLM takes token ids of shape (batch, length): alone, as (ids, labels), or "
            f"in a dict under 'input_ids'. The batch has {found}. Tokenize and pad the text first."
        )
    if labels is not None and getattr(labels, "shape", None) != ids.shape:
        raise DataError(
            f"The labels are {_describe(labels)}, but the ids are {_describe(ids)}. Give a label "
            f"for each token, with {IGNORED} for those that do not count."
        )
    if labels is not None and not shift:
        return Tokens(ids, keywords, labels.long())
    targets = (ids if labels is None else labels)[:, 1:].long()
    mask = keywords.get("attention_mask")
    if labels is None and mask is not None and mask.ndim == 2:
        targets = targets.where(mask[:, 1:].bool() & mask[:, :-1].bool(), IGNORED)
    if labels is None and (positions := keywords.get("position_ids")) is not None:
        targets = targets.where(positions[..., 1:] != 0, IGNORED)  # The next document begins.
    return Tokens(ids, keywords, F.pad(targets, (0, 1), value=IGNORED))


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def check_alignment(batch: Any, shift: bool) -> None:
    """Refuse labels that are shifted once too often or not at all, or that are something else."""
    ids, _, labels = split(batch)
    if labels is None:
        return
    same, following = _matches(labels, ids), _matches(labels[:, :-1], ids[:, 1:])
    if shift and following and not same:
        raise DataError(
            "Each label is the next token already, and td.CausalLM would shift them again. Pass "
            "td.CausalLM(shift=False)."
        )
    if not shift and same and not following:
        raise DataError(
            "Each label is its own position's token, so the model would learn to copy. Leave out "
            "shift=False."
        )
    if shift and not same and _is_mask(labels) and ids.max() > 1:
        raise DataError(
            "The labels are an attention mask. A tuple is (ids, labels): pass "
            "{'input_ids': ids, 'attention_mask': mask} instead."
        )
    if shift and _are_masked_out(labels, ids):
        raise DataError(
            "The labels are those of masked language modeling: scattered tokens that the ids hide. "
            "Pass mlm=False to DataCollatorForLanguageModeling. If they are meant, shift them "
            "yourself and pass td.CausalLM(shift=False)."
        )


def _is_mask(labels: Tensor) -> bool:
    """Return whether each row is a run of ones, with zeros on at most one side."""
    edges = (labels[:, 1:] != labels[:, :-1]).sum(1)
    return bool(((labels == 0) | (labels == 1)).all() and (edges <= 1).all())


def _are_masked_out(labels: Tensor, ids: Tensor) -> bool:
    """Return whether most labels stand apart, and most have one same other token in their place."""
    counted = labels != IGNORED
    hidden, half = ids[counted & (labels != ids)], counted.sum() / 2
    if len(hidden) < 4:  # Too few to tell.
        return False
    apart = counted[:, 1:] & ~counted[:, :-1]
    return bool(apart.sum() > half and (hidden == hidden.median()).sum() > half)


def _matches(labels: Tensor, ids: Tensor) -> bool:
    counted = labels != IGNORED
    return bool(counted.any() and (labels == ids)[counted].all())


def arrange(tokens: Tokens) -> tuple[list[list[int]], list[int]] | None:
    """Return which sequences go in each packed row, and their lengths; `None` if they cannot.

    A sequence ends at its last target, and must be attended to throughout. Rows are as long as
    the longest sequence, and are filled first-fit, longest first.
    """
    if not tokens.is_text or "attention_mask" not in tokens.keywords:
        return None
    needed = (tokens.targets != IGNORED).flip(1).cumsum(1).flip(1) > 0
    masked = (needed & ~tokens.keywords["attention_mask"].bool()).sum()
    *lengths, gaps = torch.cat([needed.sum(1), masked[None]]).tolist()  # Waits for the device.
    if gaps or not any(lengths):
        return None
    rows: list[list[int]] = []
    room: list[int] = []
    for sequence in sorted(range(len(lengths)), key=lambda at: -lengths[at]):
        if length := lengths[sequence]:
            row = next((at for at, left in enumerate(room) if left >= length), len(rows))
            if row == len(rows):
                rows.append([])
                room.append(max(lengths))
            rows[row].append(sequence)
            room[row] -= length
    return rows, lengths


def pack(tokens: Tokens, rows: list[list[int]], lengths: list[int]) -> Tokens:
    """Put sequences end to end. `position_ids` that start again at 0 mark where each begins."""
    width, padded = max(sum(lengths[at] for at in row) for row in rows), tokens.ids.shape[1]
    sources, positions = [], []
    for row in rows:
        left = width - sum(lengths[at] for at in row)
        for start, length in [*((at * padded, lengths[at]) for at in row), (None, left)]:
            positions.append(torch.arange(length, device="cpu"))
            sources.append(
                torch.full_like(positions[-1], -1) if start is None else start + positions[-1]
            )
    source, position = torch.stack([torch.cat(sources), torch.cat(positions)]).to(tokens.ids.device)
    # An index of -1 is the filler: it reads the last id, and the element that is added here.
    targets = F.pad(tokens.targets.flatten(), (0, 1), value=IGNORED)[source]
    places = source.new_full((tokens.ids.numel() + 1,), len(source))
    places[source] = torch.arange(len(source), device=source.device)
    return Tokens(
        tokens.ids.flatten()[source].view(-1, width),
        {"position_ids": position.view(-1, width).clone()},
        targets.view(-1, width),
        places[:-1].view(tokens.ids.shape).clone(),
    )
