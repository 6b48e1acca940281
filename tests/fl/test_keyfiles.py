import random

import pytest

from secagg import Identity, InputError, Roster
from secagg.fl import keyfiles

NAMES = ["no", "007", "1e3", "null", "St. Mary's: east #2", "Zürich", "*", "<<", "病院 🏥"]
SITES = [Identity.generate(name, random.Random(name).randbytes) for name in NAMES]
KEY_A = SITES[0].public_key.hex()
KEY_B = SITES[1].public_key.hex()
ROSTER_HEADER = "format: secagg-roster\nversion: 1\nsites:\n"


@pytest.mark.parametrize("site", SITES, ids=NAMES)
def test_identity_and_public_line_round_trip(tmp_path, site):
    keyfiles.save_identity(tmp_path / "key", site)
    assert keyfiles.load_identity(tmp_path / "key") == site
    line = keyfiles.format_public_line(site.name, site.public_key)
    for variant in (line, f"\ufeff {line}\r\n", line.replace(" ", "\r\n", 3)):
        assert keyfiles.parse_public_line(variant) == (site.name, site.public_key)


def test_identity_file_is_private_and_never_overwritten(tmp_path):
    keyfiles.save_identity(tmp_path / "key", SITES[0])
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600
    with pytest.raises(InputError, match="already exists"):
        keyfiles.save_identity(tmp_path / "key", SITES[1])
    assert keyfiles.load_identity(tmp_path / "key") == SITES[0]


def test_typo_in_identity_file_neither_changes_key_nor_reveals_secret(tmp_path):
    path = tmp_path / "key"
    site = SITES[0]
    keyfiles.save_identity(path, site)
    text = path.read_text()
    secret = site.secret.hex()
    errors = []
    for index in range(text.index("format"), len(text)):
        for typo in ("", "0", " ", ": ", "\n", '"', "*"):
            path.write_text(text[:index] + typo + text[index + 1 :])
            try:
                assert keyfiles.load_identity(path).secret == site.secret
            except InputError as error:
                errors.append(str(error))
    assert any("damaged" in error for error in errors)
    assert not [error for error in errors if secret[:8] in error or secret[-8:] in error]


def test_identity_file_is_rejected_as_roster_or_public_key(tmp_path):
    keyfiles.save_identity(tmp_path / "key", SITES[0])
    with pytest.raises(InputError, match="a secagg-identity file, not a secagg-roster file"):
        keyfiles.load_roster(tmp_path / "key")
    with pytest.raises(InputError, match=r"KEY NAME`$"):
        keyfiles.parse_public_line((tmp_path / "key").read_text())


@pytest.mark.parametrize("count", [0, len(SITES)])
def test_roster_round_trips(tmp_path, count):
    keyfiles.save_roster(tmp_path / "roster", Roster.of(SITES[:count]))
    assert keyfiles.load_roster(tmp_path / "roster") == Roster.of(SITES[:count])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_roster_accepts_editor_encodings(tmp_path, encoding):
    text = f"{ROSTER_HEADER}    no: {KEY_A.upper()}  # Oslo\n\n    007: '{KEY_B}' "
    (tmp_path / "roster").write_text(text, encoding, newline="\r\n")
    assert keyfiles.load_roster(tmp_path / "roster") == Roster.of(SITES[:2])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{ROSTER_HEADER}  a: {KEY_A}\n  a: {KEY_B}", "line 5: 'a' appears twice"),
        (f"{ROSTER_HEADER}  a: {KEY_A}\n  b: {KEY_A.upper()}", "'a' and 'b' have the same key"),
        (f"{ROSTER_HEADER}  a: {KEY_A[:-1]}", "key of 'a' must be 64 hexadecimal digits"),
        (f"{ROSTER_HEADER}  a: {'0' * 64}", "key of 'a' is not an Ed25519 public key"),
        (f"{ROSTER_HEADER}  a: {KEY_A}\nb: {KEY_B}", "indentation"),
        (f"{ROSTER_HEADER}  - a: {KEY_A}", "`name: public key`"),
        (f"{ROSTER_HEADER}  ' a': {KEY_A}", "no outer space"),
        (ROSTER_HEADER.replace("1", "2"), "has format 2; this release reads 1"),
        (f"a: {KEY_A}", "`format: secagg-roster` is missing"),
    ],
)
def test_load_roster_rejects_invalid_file(tmp_path, text, cause):
    (tmp_path / "roster").write_text(text)
    with pytest.raises(InputError, match=cause):
        keyfiles.load_roster(tmp_path / "roster")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"1 {KEY_A}", "KEY NAME"),
        (f"2 {KEY_A} a", "has format 2"),
        (f"1 {KEY_A[1:]} a", "64 hex"),
        (f"1 {KEY_A} a\nThanks", "a name"),
    ],
)
def test_parse_public_line_rejects_invalid_line(line, cause):
    with pytest.raises(InputError, match=cause):
        keyfiles.parse_public_line(f"secagg-public-key {line}")


def test_fingerprints_are_distinct_and_have_groups_of_four_digits():
    fingerprints = {keyfiles.compute_fingerprint(site.public_key) for site in SITES}
    assert len(fingerprints) == len(SITES)
    assert all([len(group) for group in text.split("-")] == [4] * 8 for text in fingerprints)
