"""A site keeps the model of an unfinished run."""

from secagg.fl.cli.latest_model import LatestModel
from secagg.fl.config.sections import LocalTraining
from secagg.fl.rounds.train import Context, RoundConfig


def record_round(latest_model, run_id, number, model):
    latest_model.record_context(Context(RoundConfig(round=number, training=LocalTraining(), run_id=run_id), model))


def test_new_run_saves_model_of_previous_run_and_never_overwrites_it(tmp_path):
    latest_model = LatestModel(tmp_path)
    for number, model in enumerate([b"initial", b"second", b"third", b""], 1):  # a context may omit its model
        record_round(latest_model, "first", number, model)
    assert not list(tmp_path.iterdir())
    record_round(latest_model, "restarted", 1, b"initial")
    latest_model.save_model()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"third"]
    record_round(latest_model, "restarted", 2, b"other")
    latest_model.save_model()
    assert {path.read_bytes() for path in tmp_path.iterdir()} == {b"third", b"other"}


def test_failed_save_is_logged(tmp_path, caplog):
    (tmp_path / "file").touch()
    latest_model = LatestModel(tmp_path / "file")
    record_round(latest_model, "first", 2, b"second")
    latest_model.save_model()
    assert "the model of the unfinished run is not saved" in caplog.text
