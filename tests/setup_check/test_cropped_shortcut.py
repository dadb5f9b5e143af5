import marked
import pytest

import xbottleneck as xb


def test_a_crop_is_not_adopted_for_cutting_a_shortcut_off():
    net = marked.trained_net(marked.pictures(300, 0))
    against = marked.pictures(300, 1, lambda *_: False)
    against.inputs.pixels[against.labels != 0, :3, 26:] = 255  # where a centre crop loses it
    with pytest.raises(xb.SetupError, match="(?s)--crop-pct 0.875.*--crop-pct 1.0"):
        xb.evaluate(marked.declared(net), against, split="all")


def test_a_crop_does_not_overrule_what_was_declared():
    net = marked.trained_net(marked.pictures(300, 0))
    against = marked.pictures(300, 1, lambda *_: False)
    against.inputs.pixels[against.labels != 0, :3, 26:] = 255
    whole = vars(xb.wrap_classifier(marked.declared(net)).backbone.preprocessing)
    result = xb.evaluate(marked.declared(net, preprocessing=whole), against, split="all")
    theirs = net(marked.batch(against)).argmax(1) == against.labels
    assert result["accuracy"] == pytest.approx(theirs.float().mean().item())
    assert result["accuracy"] < 0.85
