import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from treadle.tasks.causal_lm.batches import arrange, pack, read
from treadle.tasks.causal_lm.cross_entropy import from_hidden


@given(st.lists(st.integers(0, 12), min_size=1, max_size=9).filter(lambda each: max(each) > 1))
def test_each_target_keeps_its_own_prefix(lengths):
    mask = torch.arange(12) < torch.tensor(lengths)[:, None]
    tokens = read(
        {"input_ids": torch.arange(mask.numel()).view(-1, 12), "attention_mask": mask}, True
    )
    packed = pack(tokens, *arrange(tokens))
    assert torch.equal(packed.unpacked(packed.targets, -100), tokens.targets)
    assert (packed.targets != -100).sum() == sum(max(length - 1, 0) for length in lengths)
    for row, place in (packed.targets != -100).nonzero().tolist():
        position, target = packed.keywords["position_ids"][row, place], packed.targets[row, place]
        prefix = packed.ids[row, place - position : place + 1]
        assert prefix.tolist() == list(range(target - target % 12, target))


@given(st.integers(0, 99), st.sampled_from([0.0, 0.3, 1.0]), st.booleans())
def test_the_loss_and_its_gradients_are_torchs(seed, smoothing, bias):
    torch.manual_seed(seed)
    head, hidden = nn.Linear(3, 7, bias).double(), torch.randn(2, 5, 3).double().requires_grad_()
    targets = torch.randint(7, (2, 5)).where(torch.rand(2, 5) < 0.6, -100)
    found = from_hidden(hidden, head, targets, smoothing).total
    wanted = F.cross_entropy(head(hidden).mT, targets, reduction="sum", label_smoothing=smoothing)
    results = [
        (x, torch.autograd.grad(3 * x, [hidden, *head.parameters()])) for x in (found, wanted)
    ]
    torch.testing.assert_close(*results)
