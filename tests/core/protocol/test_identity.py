"""Identities and rosters."""

import pytest

import secagg
from secagg import Identity, InputError, Roster


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"a": bytes(32), "b": bytes(32)}, "same key"),
        ({"a": bytes(31)}, "32 bytes"),
        ({"": bytes(32)}, "printable"),
        ({"a\nb": bytes(32)}, "printable"),
    ],
)
def test_roster_rejects_invalid_entries(keys, cause):
    with pytest.raises(InputError, match=cause):
        Roster(keys)


def test_roster_ignores_order_and_client_must_match_it():
    identities = [Identity.generate(name) for name in "abc"]
    roster = Roster.of(identities)
    assert roster.digest == Roster.of(identities[::-1]).digest != Roster.of(identities[1:]).digest
    with pytest.raises(InputError, match="another key"):
        secagg.Client(Identity.generate("a"), roster, secagg.MemoryStore())
