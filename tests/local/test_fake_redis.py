import pytest
import redis

from tests.support.fleet import eventually
from tests.support.servers import RedisServer


@pytest.fixture(scope="module")
def fake():
    with RedisServer(fake=True) as server:
        yield server


def test_large_binary_values_errors_and_pipelines_pass_whole(fake):
    value = bytes(range(256)) * 20_000
    with redis.Redis(unix_socket_path=fake.socket) as client:
        pipeline = client.pipeline(transaction=False).set("k", value).lpop("k").evalsha("0" * 40, 0).mget("k", "none")
        stored, wrong_type, no_script, values = pipeline.execute(raise_on_error=False)
    assert (stored, values) == (True, [value, None])
    assert "WRONGTYPE" in str(wrong_type)
    assert isinstance(no_script, redis.exceptions.NoScriptError)


@pytest.mark.parametrize("command", [("BLPOP", "list", 0), ("SUBSCRIBE", "channel")])
async def test_a_client_that_is_gone_takes_nothing_meant_for_others(fake, command):
    gone = redis.UnixDomainSocketConnection(fake.socket, client_name="gone")
    gone.send_command(*command)
    gone.disconnect()
    await eventually(lambda: "gone" not in [client.get("name") for client in fake.redis.client_list()])
    fake.redis.rpush("list", "element")
    assert fake.redis.publish("channel", "message") == 0
    assert fake.redis.lpop("list") == "element"
