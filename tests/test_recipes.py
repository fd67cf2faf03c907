"""Each page of docs/recipes trains what a plain loop trains on the same batches, and learns."""

import contextlib
import copy
import pickle
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from jobs import on_ranks  # noqa: F401
from safetensors.torch import load_file
from snippets import ROOT, run_page

import treadle as td
from treadle.engine.loop import Loop

RECIPES = ROOT / "docs" / "recipes"
# The kernel that treadle chooses. Another rounds differently, which a ReLU's kink can amplify.
Adam, AdamW = (partial(kind, fused=True) for kind in (torch.optim.Adam, torch.optim.AdamW))


def run_recipe(name):
    """Run a page. Return its names, and a record of each of its fits.

    A record has the model before the fit (`start`), its state afterwards (`end`), the batches of
    each update (`windows`), and torch's RNG state at the first update.
    """
    fits, fit, train_step = [], td.Trainer.fit, Loop.train_step

    def recorded_fit(trainer, *arguments, **keywords):
        fits.append(SimpleNamespace(start=copy.deepcopy(trainer.model), windows=[]))
        try:
            return fit(trainer, *arguments, **keywords)
        finally:
            fits[-1].end = copy.deepcopy(trainer.model.state_dict())

    def recorded_step(loop, window):
        if not fits[-1].windows:
            fits[-1].rng_state = torch.get_rng_state()
        fits[-1].windows.append(copy.deepcopy(window))
        return train_step(loop, window)

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("error", td.TreadleWarning)
        patch.setattr(td.Trainer, "fit", recorded_fit)
        patch.setattr(Loop, "train_step", recorded_step)
        return SimpleNamespace(**run_page(RECIPES / f"{name}.md")), fits


def check(fit, optimizer, loss, *, model=None, clip=None, scheduler=None, after=None):
    """Train `fit.start` by hand on `loss(model, *batches)`, and compare it with `fit.end`."""
    model = (model or fit.start).train()
    torch.set_rng_state(fit.rng_state)
    for window in fit.windows:

        def closure(window=window):
            optimizer.zero_grad()
            value = loss(model, *window)
            value.backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            return value

        optimizer.step(closure)
        if scheduler:
            scheduler.step()
        if after:
            after()
    assert fit.windows
    assert_close(fit.end, model.state_dict())


def assert_close(found, expected):
    # Adam turns the rounding noise in an attention key's bias, whose gradient is 0, into steps.
    noise = ("key.bias", "k_proj.bias", "to_k.bias")
    found, expected = (
        {name: tensor for name, tensor in state.items() if not name.endswith(noise)}
        for state in (found, expected)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def cross_entropy(model, *batches):
    x, y = map(torch.cat, zip(*batches, strict=True))
    return F.cross_entropy(model(x), y)


def own_loss(model, batch):
    return model(**batch).loss


def column(page, name):
    return page.trainer.history.epochs[name].tolist()


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch, quick_compiler):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))


def test_every_recipe_is_listed_and_tested():
    index = (RECIPES / "index.md").read_text(encoding="utf-8")
    for page in set(RECIPES.glob("*.md")) - {RECIPES / "index.md"}:
        assert f"]({page.name})" in index
        assert f"test_{page.stem.replace('-', '_')}" in globals()


def test_image_classification():
    page, [fit] = run_recipe("image-classification")

    def loss(model, batch):
        return F.cross_entropy(model(page.shift(batch[0])), batch[1], label_smoothing=0.1)

    optimizer = AdamW(fit.start.parameters())
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=len(fit.windows))
    check(fit, optimizer, loss, scheduler=cycle)
    assert (page.labels == page.valid[1]).mean() > 0.85


def test_segmentation():
    from sklearn.metrics import jaccard_score

    page, [fit] = run_recipe("segmentation")
    # Given labels, the model upsamples and ignores 255 by itself.
    check(fit, AdamW(fit.start.parameters(), 0.01), lambda model, batch: model(*batch).loss)

    images, masks = page.valid[0][:], page.valid[1][:]
    found = page.full_size(page.model(images)).argmax(1)
    iou = jaccard_score(masks[masks != 255], found[masks != 255], average="macro")
    assert column(page, "valid_iou")[-1] == pytest.approx(iou, abs=1e-3)
    assert iou > 0.7


def test_detection():
    page, [fit] = run_recipe("detection")
    check(fit, AdamW(fit.start.parameters(), 3e-3), own_loss, clip=0.1)
    assert page.boxes.shape == (32, 4, 4)
    assert column(page, "valid_loss")[-1] < column(page, "valid_loss")[0]


def test_text_classification():
    import transformers

    page, [fit] = run_recipe("text-classification")
    parameters, steps = list(fit.start.parameters()), len(fit.windows)
    matrices = {"params": [p for p in parameters if p.ndim > 1]}
    others = {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0}
    optimizer = AdamW([matrices, others], 5e-3)
    linear = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    check(fit, optimizer, own_loss, clip=1.0, scheduler=linear)

    saved = transformers.AutoModelForSequenceClassification.from_pretrained("classifier")
    tokenizer = transformers.AutoTokenizer.from_pretrained("classifier")
    texts = tokenizer(["the plot was bad", "the cast was great"], return_tensors="pt")
    assert saved(**texts).logits.argmax(1).tolist() == [0, 1]
    assert column(page, "valid_accuracy")[-1] > 0.9


def test_lora():
    import peft
    import transformers

    page, [fit] = run_recipe("lora")
    base = copy.deepcopy(fit.start).unload()

    def loss(model, *batches):
        tokens = sum((batch["labels"] != -100).sum() for batch in batches)
        return sum(model(**batch, num_items_in_batch=tokens).loss for batch in batches)

    optimizer = AdamW(fit.start.parameters(), 0.01)
    cosine = transformers.get_cosine_schedule_with_warmup(optimizer, 2, len(fit.windows))
    check(fit, optimizer, loss, clip=1.0, scheduler=cosine)

    batch = page.collate(page.examples)
    before = base(**batch).loss
    after = peft.PeftModel.from_pretrained(base, "adapter")(**batch).loss
    torch.testing.assert_close(after, page.model(**batch).loss)
    assert after < before - 0.2


def test_graph_network():
    page, [fit] = run_recipe("graph-network")
    check(fit, AdamW(fit.start.parameters(), 0.01), lambda *both: page.classify(*both).loss)
    assert column(page, "valid_accuracy")[-1] > 0.85


def test_vae():
    from torch.distributions import Bernoulli, Normal, kl_divergence

    page, [fit] = run_recipe("vae")
    warmup = len(fit.windows) * 3 // 5
    weights = (min(step / warmup, 1) for step in range(len(fit.windows)))

    def loss(model, x):
        mean, log_variance = model.encoder(x).chunk(2, 1)
        posterior = Normal(mean, (log_variance / 2).exp())
        pixels = Bernoulli(logits=model.decoder(posterior.rsample()), validate_args=False)
        kl = kl_divergence(posterior, Normal(0, 1)).sum()
        return (next(weights) * kl - pixels.log_prob(x).sum()) / len(x)

    check(fit, AdamW(fit.start.parameters(), 0.01), loss)
    losses, error, kl = (column(page, f"valid_{name}") for name in ("loss", "error", "kl"))
    assert losses[0] == pytest.approx(error[0] + kl[0])
    assert losses[-1] < losses[0]
    assert kl[-1] > 0.5


def test_diffusion():
    page, [fit] = run_recipe("diffusion")
    seen = []

    def remember():
        seen.append(copy.deepcopy(fit.start.state_dict()))

    check(fit, AdamW(fit.start.parameters(), 3e-3), page.denoise, clip=1.0, after=remember)
    shares = 0.9 ** torch.arange(len(seen)).flip(0)
    average = {
        name: torch.stack([state[name] for state in seen], -1) @ shares / shares.sum()
        for name in fit.end
    }
    assert_close(load_file("pipeline/unet/diffusion_pytorch_model.safetensors"), average)
    assert_close(page.model.state_dict(), fit.end)
    assert len(page.samples) == 4
    assert column(page, "valid_loss")[-1] < 0.5  # Predicting no noise scores 1.


def test_contrastive():
    page, [fit] = run_recipe("contrastive")

    def loss(model, *batches):
        x, y = map(torch.cat, zip(*batches, strict=True))
        return page.SupConLoss(temperature=0.1)(model(x), y)

    assert sum(len(y) for _, y in fit.windows[0]) == 128
    check(fit, AdamW(fit.start.parameters(), 0.01), loss)
    assert column(page, "valid_precision_at_1")[-1] > 0.9


def test_momentum_teacher():
    page, [fit] = run_recipe("momentum-teacher")
    student, teacher = fit.start.student, fit.start.teacher

    def follow():
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.data = torch.lerp(slow.data, fast.data, 0.01)

    optimizer = AdamW([*student.parameters(), *fit.start.predictor.parameters()], 3e-3)
    check(fit, optimizer, page.byol, after=follow)
    assert column(page, "train_loss")[-1] < column(page, "train_loss")[0]


def test_distillation():
    page, [first, second] = run_recipe("distillation")
    check(first, AdamW(first.start.parameters(), 0.01), cross_entropy)
    teacher = first.start.eval()

    def loss(student, batch):
        # It differs from the KL divergence by the teacher's entropy, which has no gradient.
        soft = F.cross_entropy(student(batch[0]) / 2, (teacher(batch[0]).detach() / 2).softmax(1))
        return 4 * soft + cross_entropy(student, batch)

    check(second, AdamW(second.start.parameters(), 0.02), loss)
    torch.testing.assert_close(page.teacher.state_dict(), first.end, rtol=0, atol=0)
    assert_close(load_file("student.safetensors"), second.end)
    assert column(page, "valid_accuracy")[-1] > 0.85


def test_physics_informed():
    page, [first, second] = run_recipe("physics-informed")

    def loss(model, points):
        return sum(page.poisson(model, points).values())

    check(first, Adam(first.start.parameters(), 0.03), loss)
    lbfgs = torch.optim.LBFGS(second.start.parameters(), line_search_fn="strong_wolfe")
    check(second, lbfgs, loss)
    assert page.u == pytest.approx(torch.sin(torch.pi * page.valid).numpy(), abs=0.01)


def test_truncated_backpropagation():
    page, [fit] = run_recipe("truncated-backpropagation")
    rows = page.text[:4000].view(8, 500)
    fit.windows = [[start] for start in range(0, 499, 16)] * 2  # The order matters too.
    hidden = None

    def loss(model, start):
        nonlocal hidden
        chunk = rows[:, start : start + 17]
        carried = hidden.detach() if start else None
        features, hidden = model.gru(model.embedding(chunk[:, :-1]), carried)
        return F.cross_entropy(model.head(features).flatten(0, 1), chunk[:, 1:].flatten())

    check(fit, AdamW(fit.start.parameters(), 0.02), loss, clip=1.0)
    assert column(page, "valid_loss")[-1] < 0.2


def test_reinforcement_learning():
    page, fits = run_recipe("reinforcement-learning")
    policy = fits[0].start
    optimizer = Adam(policy.parameters(), 0.01)
    for fit in fits:
        check(fit, optimizer, page.ppo, model=policy, clip=0.5)
    assert page.score > 50  # Random play scores 22.


def test_sweep():
    page, fits = run_recipe("sweep")
    trials = page.study.trials
    for fit, trial in zip(fits, [*trials, page.study.best_trial], strict=True):
        check(fit, AdamW(fit.start.parameters(), trial.params["lr"]), cross_entropy)
    pruned = [at for at, trial in enumerate(trials) if trial.state.name == "PRUNED"]
    assert min(len(fits[at].windows) for at in pruned) < len(fits[0].windows)
    assert page.trainer.evaluate(page.test)["accuracy"] > 0.9


def many_gpus(_, folder):
    torch.manual_seed(torch.distributed.get_rank())  # The script does not seed its model.
    with contextlib.chdir(folder):
        page, [fit] = run_recipe("many-gpus")
    return pickle.dumps((fit, page.scores))  # The pipe would pass tensors as shared memory.


def test_many_gpus(on_ranks, tmp_path):  # noqa: F811
    (fit, scores), (other, other_scores) = map(
        pickle.loads, on_ranks(many_gpus, 2, "ddp", tmp_path)
    )
    assert [len(each.windows[0][0][1]) for each in (fit, other)] == [64, 64]
    fit.windows = [own + rest for own, rest in zip(fit.windows, other.windows, strict=True)]
    check(fit, AdamW(fit.start.parameters(), 0.01), cross_entropy)
    assert_close(other.end, fit.end)
    assert_close(load_file("digits.safetensors"), fit.end)
    assert scores == other_scores
    assert scores["accuracy"] > 0.9
