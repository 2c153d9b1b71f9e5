import chaos
from support.system import tmpfs


def test_a_short_chaos_run_serves_every_request_rightly(tmp_path):
    with tmpfs(tmp_path / "probe", "size=4k"):  # skips where mounts are not to be had
        report = chaos.run(requests=600, seed=1)
    assert [report[name] for name in ("wrong", "failed", "hung", "litter")] == [0, [], 0, []]
    assert set(report["origins"]) == {"compiled", "shared"}
    assert set(report["faults"]) == {"kill", "stop", "damage", "fill_disk", "prune"}
