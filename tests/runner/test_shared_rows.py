"""Runs that read the same rows are planned once, and a head's are mapped over one gather."""

import numpy as np
import pytest
from tiny import assert_close, config_for, outcome, write_table

import ocljax
from ocljax.protocols.pds.protocol import PDS

RATES = np.geomspace(1e-4, 1e-3, 9).tolist()


def test_more_rates_need_no_more_plans(tmp_path, monkeypatch):
    config, plan, made = config_for(write_table(tmp_path / "t.csv")), PDS.plan, []
    monkeypatch.setattr(PDS, "plan", lambda *given: made.append(None) or plan(*given))
    ocljax.run(config)
    alone = len(made)
    ocljax.sweep(config, {"grid": {"optimizer.lr": RATES[:4]}})
    assert len(made) == 2 * alone > 0


@pytest.mark.parametrize("protocol", ["pds", "realtime"])
def test_mapped_heads_score_as_they_do_alone_and_resume_with_the_same_bits(tmp_path, protocol):
    x = np.random.default_rng(0).normal(size=(240, 400))
    stream = ocljax.make_stream(x, x[:, 0] + x[:, 1], np.arange(240) // 60, classes=None)
    config = {"data": {"source": stream}, "protocol": protocol, "model": "linear", "method": "er"}
    config |= {"batch_size": 8, "initial": {"epochs": 1}, "grid": {"optimizer.lr": RATES}}
    whole = ocljax.sweep(config, out=tmp_path).runs
    assert whole[2].seconds["shared_by"] == 8
    assert_close(whole[2], ocljax.run(config, {"optimizer.lr": RATES[2]}))
    (tmp_path / f"runs/{whole[2].id}.json").unlink()
    again = ocljax.sweep(config, out=tmp_path).runs[2]
    assert again.seconds["shared_by"] == 1
    assert outcome(again) == outcome(whole[2])
