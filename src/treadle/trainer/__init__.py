"""The verbs. Each file holds one family of them, and little logic of its own."""

from treadle.trainer.diagnosing import Diagnosing
from treadle.trainer.fine_tuning import FineTuning


class Trainer(FineTuning, Diagnosing):
    """Trains a model in place.

    Args:
        model: Any `nn.Module`.
        loss: A function or module of `(prediction, target)`. Leave it out for a model whose
            result carries its loss, or with a `task`.
        task: `task(model, batch)` gives the loss, or a `td.Output`.
        optimizer: A name from `torch.optim`, a class, a factory `params -> Optimizer`, a
            `td.Optimizer` recipe or a built optimizer.
        lr: The rate; by default the optimizer's own.
        metrics: Names, torchmetrics objects or functions `(prediction, target)`.
        callbacks: Callbacks and transforms, for every call.
        accumulate: Batches in each update.
        clip: A limit on the global gradient norm, or a transform such as `td.ClipValue`.
        precision: `"fp32"`, `"bf16"` or `"fp16"`.
        compile: `True` for the fastest tier that is right for the model, `False` for eager,
            `"auto"` to compile where the planned work repays it.
        device: Where to train. `"auto"` takes an accelerator if there is one.
        parallel: How to use the processes of `torchrun` or `td.launch`: `"auto"` or `"ddp"`,
            `"fsdp"`, a `td.DDP` or a `td.FSDP`. With `False` this process trains alone.
        seed: Drives shuffling and every random draw. `None` draws one from torch's generator.
        run: A folder, or a `td.Run`, for history and checkpoints. Without it nothing is written.

    >>> import torch
    >>> from torch import nn
    >>> x = torch.linspace(-1, 1, 64)[:, None]
    >>> trainer = Trainer(nn.Linear(1, 1), nn.MSELoss(), optimizer="sgd", lr=0.5, seed=0)
    >>> history = trainer.fit((x, 3 * x + 1), epochs=50, progress=False)
    >>> trainer.predict(torch.tensor([[2.0]])).round(3)
    array([[7.]], dtype=float32)
    """
