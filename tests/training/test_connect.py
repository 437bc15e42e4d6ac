import pytest

import gradpool as gp
from gradpool._client.client import core_of
from gradpool._client.remote_model import RemoteModel


@pytest.mark.parametrize(
    ("own", "wanted"),
    [
        ({}, {"compression": "int8"}),
        ({"compression": gp.TopK(0.1)}, {"compression": gp.TopK(0.2)}),
        ({"pull_compression": "fp16"}, {"pull_compression": "bf16"}),
    ],
)
def test_a_ready_client_must_not_contradict_the_wrappers_compression(own, wanted):
    with gp.ParameterServerClient(gp.ParameterServer(), 0, **own) as client:
        with pytest.raises(ValueError, match="contradicts the ready client"):
            RemoteModel.connect(client, 0, **wanted)
        assert RemoteModel.connect(client, 0, **own).core is core_of(client)
        assert RemoteModel.connect(client, 0).core is core_of(client)


def test_a_server_in_a_crash_loop_is_given_up_on():
    def call():
        raise gp.ServerRestartedError("again")

    with pytest.raises(gp.ServerRestartedError):
        RemoteModel.connect(gp.ParameterServer(), 0).retrying(call)
