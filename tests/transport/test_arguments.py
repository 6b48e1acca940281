"""Typical mistakes of a caller are reported with their cause."""

import numpy as np
import pytest

from secagg import InputError
from secagg.transport import Hub, collect_sum_async, contribute_async
from tests.support.network import parametrize_scheme, wait_until

pytestmark = parametrize_scheme("ws")


@pytest.mark.parametrize(("name", "value"), [("tls", "server.pem"), ("limits", {"ping_seconds": 1})])
async def test_option_of_wrong_type_raises_input_error(network, name, value):
    with pytest.raises(InputError, match=f"{name} must be"):
        Hub(network.roster, **{name: value})
    await network.start_hub()
    with pytest.raises(InputError, match=f"{name} must be"):
        await network.start_site("a", **{name: value})


async def test_hub_stays_usable_after_argument_of_wrong_type(network):
    hub = await network.start_hub()
    await network.connect_sites()
    with pytest.raises(InputError, match="deadlines must be"):
        await hub.run_round(network.create_server(), deadlines=30)
    with pytest.raises(InputError, match="context must be bytes"):
        await hub.run_round(network.create_server(), "model")
    with pytest.raises(InputError, match="final must be bytes"):
        await hub.finish(np.ones(3))
    await network.run_round()
    await hub.finish(np.ones(3).data)
    assert await network.site_tasks["a"] == np.ones(3).tobytes()


async def test_collect_sum_validates_deadlines_before_listening(network):
    encoding = network.create_server().round.encoding
    with pytest.raises(InputError, match="deadlines must be"):
        await collect_sum_async(network.roster, encoding, deadlines=30, on_listening=pytest.fail)


async def test_contribute_validates_store_before_connecting(network):
    hub = await network.start_hub()
    with pytest.raises(InputError, match="store"):
        await contribute_async(hub.url, network.identities["a"], network.roster, np.ones(3), "site.db")
    assert not network.events


async def test_site_without_on_event_logs_error_of_compute(network, caplog):
    await network.start_hub()
    await network.connect_sites("abcd")
    await network.connect_sites("e", compute=lambda *_: 1 / 0, on_event=None)
    await network.run_round("abcd")
    await wait_until(lambda: "'e' refused a round (failed)" in caplog.text)
    assert "ZeroDivisionError" in caplog.text
