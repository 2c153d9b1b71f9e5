import pytest
from support.devices import on

import jitcache
from jitcache import selftest
from jitcache.runtime import devices


@on(61, 120)
@pytest.mark.parametrize("name", jitcache.ops.__all__)
def test_each_operator_passes(device, name):
    outcomes = list(selftest.run(jitcache.get(name), devices.host().device()))
    assert outcomes
    assert [each.problem for each in outcomes if each.problem] == []


@on(80)
def test_a_wrong_result_is_noticed(device):
    def rmsnorm(input, weight):
        return jitcache.ops.rmsnorm(input, weight, eps=0.1)

    rmsnorm.name, rmsnorm.axes = "rmsnorm", jitcache.ops.rmsnorm.axes
    assert all("are wrong" in each.problem for each in selftest.run(rmsnorm, devices.host().device()))
