import marked
import pytest

import xbottleneck as xb


def test_a_crop_is_not_adopted_for_cutting_a_shortcut_off():
    net = marked.trained_net(marked.pictures(300, 0))
    against = marked.pictures(300, 1, lambda *_: False)
    against.inputs.pixels[against.labels != 0, :3, 26:] = 255  # where a centre crop loses it
    with pytest.raises(xb.SetupError, match="(?s)--crop-pct 0.875.*--crop-pct 1.0"):
        xb.evaluate(marked.declared(net), against, split="all")
