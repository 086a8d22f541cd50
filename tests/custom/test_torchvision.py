"""torchvision's box filtering and mask pasting, as its detectors export them, against torchvision."""

import io

import numpy as np
import onnx
import pytest

from tests.custom.running import DEVICES, compiled
from tests.custom.test_counts import padded

torch = pytest.importorskip("torch")
roi_heads = pytest.importorskip("torchvision.models.detection.roi_heads")
ops = pytest.importorskip("torchvision.ops")

pytestmark = pytest.mark.filterwarnings("ignore")  # those of the TorchScript exporter


class Tail(torch.nn.Module):
    def forward(self, boxes, scores, labels, masks):
        kept = torch.where(scores > 0.3)[0]
        kept = kept[ops.batched_nms(boxes[kept], scores[kept], labels[kept], 0.3)[:3]]
        size = torch.tensor(20), torch.tensor(28)
        return boxes[kept], roi_heads.paste_masks_in_image(masks[kept], boxes[kept], size)


def inputs(seed):
    random = torch.Generator().manual_seed(seed)
    low, size, scores = torch.rand(3, 8, 2, generator=random)
    boxes = torch.cat([low * 12, low * 12 + 1 + size * 16], 1)
    return boxes, scores[:, 0], torch.arange(8) % 2, torch.rand(8, 1, 6, 6, generator=random)


@pytest.fixture(scope="module")
def model():
    torch.onnx.export(Tail(), inputs(0), file := io.BytesIO(), dynamo=False, opset_version=17)
    return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize("device", DEVICES)
def test_masks_are_selected_and_pasted_with_no_host_node(model, device):
    engine, given = compiled(model, device), inputs(1)
    boxes, scores, labels, masks = given
    kept = torch.where(scores > 0.3)[0]
    kept = kept[ops.batched_nms(boxes[kept], scores[kept], labels[kept], 0.3)[:3]]
    expected = boxes[kept], roi_heads.paste_masks_in_image(masks[kept], boxes[kept], (20, 28))
    for found, wanted in zip(engine(*(x.numpy() for x in given)), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    nothing = engine(*(x.numpy() for x in (boxes, scores * 0, labels, masks)))
    assert [x.shape for x in nothing] == [(0, 4), (0, 1, 20, 28)]


def test_a_loop_that_resizes_in_another_way_is_kept(model):
    other = onnx.load_from_string(model.SerializeToString().replace(b"half_pixel", b"asymmetric"))
    assert "Loop" in {node.op_type for node in padded(other, {}).graph}
