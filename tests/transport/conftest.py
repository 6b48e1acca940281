import pytest

from secagg.transport import client_tls, server_tls
from tests.support.certificates import make_certificates
from tests.support.network import Network


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture(params=["ws", "wss"])
async def network(request, certificates):
    hub_tls = None
    site_tls = None
    if request.param == "wss":
        hub_tls = server_tls(certificates.certificate, certificates.key)
        site_tls = client_tls(certificates.ca)
    async with Network(hub_tls, site_tls) as network:
        yield network
