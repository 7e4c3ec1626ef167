"""The command line captures a Transformers model once."""

import json

import pytest

import autopart
from autopart.capture import graph_cache
from tests.support import models


def test_a_cached_graph_gives_the_same_bundle_and_only_for_the_same_model(
    tmp_path, monkeypatch, capsys
):
    (config := models.llama(1).config).save_pretrained(tmp_path / "model")

    def partition(out="b", **options):
        settings = {
            "hardware": "t4",
            "seq_len": 8,
            "inference": True,
            "cache_graph": True,
        } | options
        autopart.partition(tmp_path / "model", None, 2, tmp_path / out, progress=True, **settings)
        return "Using the cached graph" in capsys.readouterr().err

    assert [partition("a"), partition()] == [False, True]
    for path in (tmp_path / "a").iterdir():
        assert path.read_bytes() == (tmp_path / "b" / path.name).read_bytes()

    def capturing(*_, **__):
        raise LookupError

    def is_captured_again(**options):
        with pytest.raises(LookupError):
            partition(**options)

    monkeypatch.setattr("autopart.capture.capture", capturing)
    for options in (
        {"cache": False},
        {"cache_graph": False},
        {"seq_len": 9},
        {"dtype": "float16"},
        {"inference": False},
        {"loss_fn": len},
    ):
        is_captured_again(**options)
    with monkeypatch.context() as patch:
        patch.setattr(graph_cache, "_last_edits", lambda package: [])
        is_captured_again()
    assert partition()

    (stored,) = (tmp_path / "cache").glob("*.graph")
    stored.write_bytes((whole := stored.read_bytes())[:-1])
    is_captured_again()
    stored.write_bytes(whole)
    for change in ({"rms_norm_eps": 1e-3}, {"attn_implementation": "eager"}):
        (tmp_path / "model" / "config.json").write_text(json.dumps(config.to_dict() | change))
        is_captured_again()
    config.save_pretrained(tmp_path / "model")
    assert partition()
