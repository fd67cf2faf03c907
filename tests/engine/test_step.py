import math

import torch
import torch.nn.functional as F
from tiered import WHOLE, quick
from torch import nn

import treadle as td


@quick
def test_a_parameter_named_applied_does_not_exempt_a_transform_from_the_rollback():
    class Shrink(td.Transform):
        def after_update(self, model, applied=None):
            model.weight.mul_(0.5)

    model, x = nn.Linear(1, 1, bias=False), torch.zeros(2, 1)
    nn.init.ones_(model.weight)
    callbacks = [Shrink(), td.SkipNonFinite()]
    trainer = td.Trainer(model, F.mse_loss, optimizer="sgd", callbacks=callbacks, compile=True)
    trainer.fit([(x, x)] * 4 + [(x + math.nan, x), (x, x)], progress=False)
    assert trainer.explain().startswith(WHOLE)
    assert model.weight.item() == 0.5**5
