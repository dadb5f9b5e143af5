import pytest
from toys import pixel_net, same_weights

import xbottleneck as xb


def tuned(net, data, **settings):
    model = xb.wrap_classifier(net, input_size=32)
    xb.fit(model, data, finetune=True, epochs=2, batch_size=16, cache=False, **settings)
    return model


def test_workers_do_not_change_a_run(shapes_data):
    net = pixel_net()
    plain = tuned(net, shapes_data, workers=0)
    assert same_weights(plain, tuned(net, shapes_data, workers=2))
    assert not same_weights(plain, tuned(net, shapes_data, workers=0, augment=False))


def test_a_workers_error_arrives_as_it_is(shapes_data):
    with pytest.raises(xb.UsageError, match="^augment must return"):
        tuned(pixel_net(), shapes_data, workers=1, augment=lambda image: None)
