import base64
import io
import re

import numpy as np
import pytest
import torch
import toys
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import treadle as td
from treadle.loggers.entries import entries_of
from treadle.loggers.images import png_of

PIXELS = np.random.default_rng(0).integers(256, size=(6, 7, 3), dtype=np.uint8)
CHW = torch.tensor(PIXELS).permute(2, 0, 1)


def decoded(png):
    return np.asarray(Image.open(io.BytesIO(png)))


@pytest.mark.parametrize(
    "value",
    [
        PIXELS,
        PIXELS[::-1].copy()[::-1] / 255,
        CHW,
        [CHW],
        (CHW / 255).requires_grad_()[None],
        Image.fromarray(PIXELS),
        Image.fromarray(PIXELS).convert("CMYK"),
        td.to_image(CHW / 127.5 - 1, value_range=(-1, 1)),
    ],
)
def test_each_form_has_the_same_pixels(value):
    (entry,) = entries_of(0, "x", value)
    assert (entry.value.width, entry.value.height) == (7, 6)
    np.testing.assert_array_equal(decoded(entry.value.png), PIXELS)


def test_a_boolean_mask_is_black_and_white():
    (entry,) = entries_of(0, "x", CHW[:1] > 127)
    np.testing.assert_array_equal(decoded(entry.value.png), 255 * (PIXELS[..., 0] > 127))


def test_a_batch_is_a_grid_in_reading_order():
    batch = torch.tensor([10, 20, 300]).view(3, 1, 1)
    found = np.asarray(td.to_image(batch, "NHW"))
    assert found[np.ix_([0, -1], [0, -1])].tolist() == [[10, 20], [255, 0]]


@pytest.mark.parametrize("shape", [(28, 28), (8, 3, 3, 3), (3, 9, 3), (9, 9, 9), (3, 2, 9)])
def test_other_arrays_stay_histograms(shape, caplog):
    assert entries_of(0, "x", torch.rand(shape))[0].value.count == np.prod(shape)
    assert not caplog.text


def test_values_out_of_range_are_asked_about_once(caplog):
    for step in range(2):
        assert entries_of(step, "kernels", torch.randn(8, 8, 3))[0].value.count == 192
    assert caplog.text.count("td.to_image") == 1


@pytest.mark.parametrize(
    ("shape", "layout"), [((3, 9, 3), None), ((9, 9, 9), None), ((3, 9, 9), "HWC"), ((9, 9), "hw")]
)
def test_an_unclear_layout_is_refused(shape, layout):
    with pytest.raises(td.SettingError, match="Pass the layout"):
        td.to_image(torch.rand(shape), layout)


def test_images_reach_tensorboard_and_the_report(tmp_path):
    def sample(trainer):
        trainer.log("../<b>", {"x": CHW + trainer.state.step})

    run, callbacks = tmp_path / "run", [toys.callback(after_epoch=sample)]
    trainer = toys.trainer(callbacks=[*callbacks, td.TensorBoardLogger()], run=run)
    toys.fit(trainer, toys.classes(), epochs=5)
    with trainer.trial():
        trainer.log("tried", CHW)
    events = EventAccumulator(str(run / "tensorboard"), {"images": 0}).Reload().Images("../<b>/x")
    assert [event.step for event in events] == [1, 2, 3, 4, 5]
    np.testing.assert_array_equal(decoded(events[-1].encoded_image_string), PIXELS + 5)

    (run / "images" / "1-damaged.png").write_bytes(b"\x89PNG")
    page = td.report(run, tmp_path / "report.html").read_text()
    shown = re.findall(r'alt="\.\./&lt;b&gt;/x" src="data:image/png;base64,([^"]+)"', page)
    found = [decoded(base64.b64decode(each)) for each in shown]
    np.testing.assert_array_equal(found, [PIXELS + step for step in (1, 3, 5)])
    assert "tried" not in page


def test_a_floating_pil_image_from_0_to_1_is_not_black():
    png = png_of("mask", Image.fromarray(np.array([[0.0, 1.0]], np.float32)))
    assert np.asarray(Image.open(io.BytesIO(png))).tolist() == [[0, 255]]
