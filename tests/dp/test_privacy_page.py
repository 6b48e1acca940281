from tests.support.docs import run_page


def test_privacy_page_runs_and_prints_documented_output(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = run_page("docs/privacy.md")
    assert capsys.readouterr().out.startswith(
        "ε = 3, δ = 1e-05 for all of one client's data; the server is not trusted"
    )
    assert page["account"].rounds == 1
    assert (page["weights"] > 0).all()
