import asyncio
import ssl

import grpc
import httpx2
import pytest
import trustme
from tritonclient.utils import InferenceServerException

from tests.serve.clients import connect, grpc_stream, request, scrape, tensors, until_final
from tests.serve.toys import Echo
from unmoor.errors import UnmoorError
from unmoor.serve.access import Access
from unmoor.serve.failures import ForbiddenError
from unmoor.serve.http import Application
from unmoor.serve.kserve.grpc_service import SERVICE
from unmoor.serve.kserve.http_routes import KServeHttp
from unmoor.serve.memory import Bodies
from unmoor.serve.registry import FixedRepository, Registry
from unmoor.serve.server import ServerOptions

KEY = {"authorization": "Bearer sesame"}
GENERATE = "/v2/models/echo/generate"


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_key_guards_everything_but_health(serve, protocol):
    ports = serve({"echo": Echo}, api_key="sesame").ports
    with connect(ports, protocol) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("echo")
        for call, *arguments in [
            (client.infer, "echo", tensors(protocol, text_input=["a"])),
            (client.get_server_metadata,),
            (client.get_model_metadata, "echo"),
            (client.get_model_config, "echo"),
            (client.get_inference_statistics,),
            (client.get_model_repository_index,),
            (client.load_model, "echo"),
            (client.unload_model, "echo"),
        ]:
            for headers in (None, {"authorization": "Bearer sesam"}, {"authorization": "Basic sesame"}):
                with pytest.raises(InferenceServerException, match=r"401|UNAUTHENTICATED"):
                    call(*arguments, headers=headers)
            call(*arguments, headers=KEY.copy())  # the HTTP client adds to it
    assert scrape(ports)


def test_the_key_guards_streams_and_openai_routes(serve):
    ports = serve({"echo": Echo}, api_key="sesame").ports
    with grpc_stream(ports) as (_, replies):
        assert "UNAUTHENTICATED" in str(replies.get(timeout=60)[1])
    with grpc_stream(ports, KEY) as (client, replies):
        client.async_stream_infer("echo", tensors("grpc", text_input=["a"]))
        assert until_final(replies)[0]["text_output"] == [b"a"]
    for path in (GENERATE, f"{GENERATE}_stream", "/v1/completions", "/v1/chat/completions", "/v1/embeddings"):
        assert request(ports, "POST", path, json={}).status_code == 401
    assert request(ports, "GET", "/v1/models", headers=KEY).status_code == 200


@pytest.mark.parametrize("key", ["", "two words", "clé"])
def test_a_key_that_no_client_could_send_is_refused(key):
    with pytest.raises(UnmoorError, match="API key"):
        ServerOptions(api_key=key)


@pytest.mark.parametrize(("key", "status"), [(None, 403), ("sesame", 200)])
def test_off_loopback_control_needs_a_key(key, status):
    """In process, so that nothing listens on the network."""

    async def statuses():
        routes = KServeHttp(Registry(FixedRepository({"echo": {1: Echo}}))).routes()
        transport = httpx2.ASGITransport(Application(routes, Access(key, loopback=False), Bodies()))
        async with httpx2.AsyncClient(transport=transport, base_url="http://models.test", headers=KEY) as client:
            paths = ("index", "models/echo/load", "models/echo/unload")
            return [(await client.post(f"/v2/repository/{path}")).status_code for path in paths]

    assert asyncio.run(statuses()) == [200, status, status]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_load_takes_only_a_name_in_the_repository(serve, protocol):
    with connect(serve({"echo": Echo}).ports, protocol) as client:
        with pytest.raises(InferenceServerException, match="nothing else"):
            client.load_model("echo", config="{}", files={"file:1/model.py": b"pass"})
        with pytest.raises(InferenceServerException, match=r"404|NOT_FOUND"):
            client.load_model("../echo")


def test_pages_of_other_sites_are_refused(serve):
    ports = serve({"echo": Echo}).ports
    for headers, status in [
        ({"origin": f"http://127.0.0.1:{ports.http}"}, 200),
        ({"host": "LocalHost:1", "origin": "http://localhost:1"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "host.docker.internal:8000"}, 200),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "https://site.test"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "site.test", "origin": "http://site.test"}, 403),
        ({"host": "localhost.site.test"}, 403),
    ]:
        assert request(ports, "POST", GENERATE, json={"text_input": "a"}, headers=headers).status_code == status


def test_tls_serves_both_protocols(serve, tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    paths = {name: tmp_path / name for name in ("tls_cert", "tls_key")}
    certificate.cert_chain_pems[0].write_to_path(paths["tls_cert"])
    certificate.private_key_pem.write_to_path(paths["tls_key"])
    authority.cert_pem.write_to_path(root := str(tmp_path / "root"))
    ports = serve({"echo": Echo}, **paths).ports
    assert httpx2.get(f"https://127.0.0.1:{ports.http}/v2", verify=ssl.create_default_context(cafile=root)).is_success
    with connect(ports, "grpc", ssl=True, root_certificates=root) as client:
        assert client.is_server_ready()
    with pytest.raises(UnmoorError, match="both"):
        serve({}, tls_cert=paths["tls_cert"])
    with pytest.raises(UnmoorError, match="not a PEM certificate"):
        serve({}, tls_cert=paths["tls_key"], tls_key=paths["tls_key"])


def test_with_no_key_a_page_cannot_point_its_own_name_at_a_server_that_listens_everywhere():
    """As one in a container does, though its port is published only on loopback."""
    page = b"site.test:8000", b"http://site.test:8000"
    with pytest.raises(ForbiddenError):
        Access(None, loopback=False).check_browser(*page)
    Access(None, loopback=False).check_browser(page[0], origin=None)
    Access("sesame", loopback=False).check_browser(*page)


def test_a_grpc_message_is_not_parsed_without_the_key(serve):
    with grpc.insecure_channel(f"127.0.0.1:{serve({}, api_key='sesame').ports.grpc}") as channel:
        assert channel.unary_unary(f"/{SERVICE}/ModelInfer").future(b"\xff").code().name == "UNAUTHENTICATED"


def test_the_log_says_where_a_request_failed_but_not_what_it_held(serve, caplog):
    class Faulty(Echo):
        async def infer(self, request):
            try:
                yield {"text_output": request.parameters[request.inputs["text_input"][0]]}, True
            except KeyError as error:
                raise ValueError(f"No {error}") from error

    caplog.set_level("DEBUG", "unmoor")
    ports, prompt = serve({"echo": Faulty}, api_key="sesame").ports, "my secret"
    for path in (GENERATE, f"{GENERATE}_stream"):
        assert prompt in request(ports, "POST", path, json={"text_input": prompt}, headers=KEY).text
    with connect(ports, "grpc") as client, pytest.raises(InferenceServerException, match=prompt):
        client.infer("echo", tensors("grpc", text_input=[prompt]), headers=KEY)
    assert caplog.text.count("ValueError, raised here") == caplog.text.count("in infer\n    raise") == 3
    assert prompt not in caplog.text and "sesame" not in caplog.text
