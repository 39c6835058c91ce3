"""Families with Gated DeltaNet, latent attention or unlike heads, beyond the usual contract."""

import pytest
import tiny
import tiny_mixers
from harness import assert_matches


@pytest.mark.parametrize("family", [*tiny_mixers.CONFIGS, "mistral"])
def test_as_published(shop, family):
    model, config = tiny.make(family), (tiny.CONFIGS | tiny.RECENT)[family]
    tiny_mixers.save_as_published(family, model, config, shop.folder / "model")
    (shop.folder / "model/model-00002-of-00002.safetensors").unlink()  # it need not be downloaded
    with shop.engine("parallel.tp=2", "parallel.pp=2") as engine:
        assert_matches(engine, model)


@pytest.mark.parametrize("family", tiny_mixers.WRAPPERS)
def test_in_the_wrapper_that_transformers_saves(shop, family):
    wrapper = tiny_mixers.wrapped(family, tiny.make(family))
    wrapper.save_pretrained(shop.folder / "model")
    with shop.engine() as engine:
        assert_matches(engine, wrapper)
