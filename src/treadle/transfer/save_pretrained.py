"""`Trainer.save_pretrained`: write the evaluation weights as a Hugging Face folder."""

from functools import partial
from pathlib import Path
from typing import Any

from treadle.checkpoint import files
from treadle.checkpoint.files import PathLike
from treadle.checkpoint.state.copying import evaluation_state, unwrapped
from treadle.checkpoint.storage.remote import bucket_of
from treadle.checkpoint.storage.transfers import uploading
from treadle.checkpoint.store import Place, Store
from treadle.checkpoint.weights import plain_key
from treadle.distributed.dtensor import gathered
from treadle.engine.eval_mode import evaluating
from treadle.engine.parts import Parts
from treadle.errors import ModelError, RunError
from treadle.model.adapters import file_keys, peft_adapters
from treadle.paths import is_url

CARD, WEIGHTS = "README.md", "model.safetensors"


def save_pretrained(parts: Parts, store: Store, path: PathLike, at: Place | None) -> Path | str:
    """Have the model write itself, with the weights of `at`. All ranks call it together."""
    path, model = path if is_url(path) else files.as_path(path), unwrapped(parts.model)
    model = getattr(model, "_orig_mod", model)
    if not hasattr(model, "save_pretrained"):
        raise ModelError(
            f"A {type(model).__name__} has no save_pretrained, as models from transformers and "
            "peft do. Call trainer.save('model.safetensors') for its weights."
        )
    adapters = peft_adapters(model)
    if len(adapters) < len(getattr(model, "peft_config", None) or ()):
        # peft computes a learnt prompt by calling the model's own prompt encoder.
        parts.strategy.require_whole_model("save_pretrained of a learnt prompt")
        with store.weights_from(at), evaluating(parts, None):
            return parts.group.broadcast(partial(_write, model, model.state_dict(), path))
    options = _adapter_options(model) if adapters else {}
    with store.weights_from(at):
        weights = evaluation_state(parts)
    if not parts.strategy.whole_model:
        if adapters:  # The base need not fit on one rank.
            needed = _saved_keys(model, embeddings=True)
            weights = {key: value for key, value in weights.items() if key in needed}
        weights = gathered(weights, keep=not parts.group.rank)
    return parts.group.broadcast(partial(_write, model, weights, path, **options))


def _saved_keys(model: Any, embeddings: bool) -> set[str]:
    keys = (file_keys(model, name, embeddings).values() for name in peft_adapters(model))
    return {plain_key(key) for each in keys for key in each}


def _adapter_options(model: Any) -> dict[str, bool]:
    """Return the options with which peft writes every weight that trains, or raise."""
    if empty := [name for name in peft_adapters(model) if not file_keys(model, name)]:
        raise ModelError(
            f"The adapter {empty[0]!r} has no weights left in the model, as after "
            "merge_and_unload(). Save the model that that call returned."
        )
    named = list(model.named_parameters(remove_duplicate=False))
    for embeddings in (False, True) if hasattr(model, "get_base_model") else (False,):
        saved = _saved_keys(model, embeddings)
        held = {parameter for name, parameter in named if plain_key(name) in saved}
        if not (lost := [name for name, p in named if p.requires_grad and p not in held]):
            return {"save_embedding_layers": True} if embeddings else {}
    raise ModelError(
        f"{lost!s:.200} train, but belong to no adapter, so the folder would lack them. List their "
        "modules in the adapter's modules_to_save, or write the whole model with "
        "model.merge_and_unload().save_pretrained(path)."
    )


def _write(model: Any, weights: dict[str, Any], target: PathLike, **options: Any) -> Path | str:
    bucket = bucket_of(target)
    with uploading(target) as (path, _), files.adding_to(path) as draft:
        present = bucket.names() if bucket else [each.name for each in path.iterdir()]
        if CARD in present:  # peft updates the model card that it finds.
            card = bucket.read(CARD) if bucket else (path / CARD).read_bytes()
            (draft / CARD).write_bytes(card or b"")
        model.save_pretrained(str(draft), state_dict=weights, **options)
        kinds = ("config.json", "adapter_config.json")
        written = [name for name in kinds if (draft / name).exists()]
        if written and (other := [n for n in kinds if n not in written and n in present]):
            raise RunError(
                f"{bucket.location if bucket else path} has {other[0]}, and from_pretrained would "
                "mix a model and an adapter that share a folder. Nothing was changed. Choose "
                "another folder."
            )
        in_shards = (draft / f"{WEIGHTS}.index.json").exists()
    if in_shards:  # An older single file would be preferred.
        bucket.delete(WEIGHTS) if bucket else (path / WEIGHTS).unlink(missing_ok=True)
    return str(target) if bucket else path
