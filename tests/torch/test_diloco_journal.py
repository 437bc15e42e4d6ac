"""DiLoCo's workers cannot tell that their journalled server has restarted."""

import pytest

import gradpool as gp
from gradpool._client.client import core_of
from gradpool._protocol.messages import Claimed, ClaimId
from gradpool._server.machine import decide
from support.diloco import EVERYONE, counters, run, served, together, values
from support.journalled import Journalled
from support.proxy import DOWN, Proxy
from support.servers import eventually


@pytest.mark.filterwarnings("ignore:this server averages nothing")
def test_the_first_worker_back_does_not_step_as_if_it_were_alone(tmp_path, monkeypatch):
    with Journalled(tmp_path / "run", None, expected_updates_per_round=1) as job:
        opts = [counters(job.address, outer_optimizer=None)[1] for _ in range(2)]
        job.restart()
        run(opts[0], 1)
        assert served(job.server) == pytest.approx([-0.7 / 2])

        monkeypatch.setattr(decide, "_RECONNECT_SECONDS", 0)
        job.restart()
        eventually(lambda: not job.server.stats().active_workers)
        for opt in opts:
            opt.close()


def test_other_fragments_are_refused_before_the_jobs_workers_are_back(tmp_path):
    with (
        Journalled(tmp_path / "run", None, **EVERYONE) as job,
        counters(job.address, 0, size=2, fragments=2)[1] as opt,
    ):
        run(opt, 1)
        job.restart()
        with pytest.raises(ValueError, match="fragments differ"):
            counters(job.address, 1, size=2)[1].leave()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_fragments_in_flight_cross_restarts_with_the_same_bits(rig, tmp_path, checkpointed):
    def train(address, between_steps):
        options = {"size": 2, "fragments": 2, "sync_every": 4, "delay": 1, "mix": 0.25}
        options |= {"outer_optimizer": None, "compression": "int4", "pull_compression": "int4"}
        workers = [counters(address, node, slope=node + 0.3, **options) for node in range(2)]
        for step in range(8):
            together(rig, *(lambda w=w, s=step: w[1].step(weight=s + 1) for w in workers))
            between_steps(step)
        together(rig, *(opt.close for _, opt in workers))
        return [(values(model), opt.steps, opt.dropped_syncs) for model, opt in workers]

    def restart(step):
        eventually(lambda: job.server.current_round() == step // 2 + 1)  # the pushes are in
        if checkpointed:
            job.server.save(job.path)
        job.restart()

    rig.start(**EVERYONE)
    with Journalled(tmp_path / "run", None, **EVERYONE) as job:
        assert train(job.address, restart) == train(rig.target(), lambda step: None)


def test_a_standby_takes_over_the_jobs_position_and_its_quorum(rig, tmp_path):
    def train(address, between_steps):
        options = {"size": 2, "fragments": 2, "sync_every": 4, "delay": 1, "compression": "int4"}
        workers = [counters(address, node, slope=node + 0.3, **options) for node in range(2)]
        for step in range(8):
            together(rig, *(opt.step for _, opt in workers))
            between_steps(step)
        together(rig, *(opt.close for _, opt in workers))
        return [(values(model), opt.steps, opt.dropped_syncs) for model, opt in workers]

    servers = [gp.ParameterServer() for _ in range(3)]
    endpoints = [
        rig.enter_context(gp.serve(server, checkpoint=tmp_path.as_uri(), standby=True))
        for server in servers[:2]
    ]
    both = "|".join(each.address for each in endpoints)
    disturbed = train(both, lambda step: step == 3 and endpoints[0].close())
    assert disturbed == train(rig.target(servers[2]), lambda step: None)
    assert servers[1].stats().settings["expected_updates_per_round"] == "all"


def test_an_id_that_was_given_out_is_not_given_again_after_a_restart(tmp_path):
    with Journalled(tmp_path / "run", None, **EVERYONE) as job:
        first = core_of(job.client()).ask(ClaimId(), Claimed).node
        job.restart()
        assert core_of(job.client()).ask(ClaimId(), Claimed).node != first


def test_a_claim_whose_reply_was_lost_uses_up_one_id(tmp_path):
    with Journalled(tmp_path / "run", None, num_nodes=2) as job, Proxy(job.address) as proxy:
        with gp.ParameterServerClient(proxy.address, transport="tcp") as visitor:
            proxy.cut(DOWN, 0)
            first = core_of(visitor).ask(ClaimId(), Claimed).node
            assert proxy.disarm()
        assert {first, core_of(job.client()).ask(ClaimId(), Claimed).node} == {0, 1}
