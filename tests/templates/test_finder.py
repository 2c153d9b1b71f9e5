import pytest
from support import FILL, SCALE

import jitcache


def test_a_template_is_found_by_name_or_by_path(write, monkeypatch):
    path = write("my kernels/scale.cu", SCALE)
    monkeypatch.setenv("JITCACHE_PATH", f"/nowhere:{path.parent}")
    monkeypatch.setenv("HOME", str(path.parent))
    keys = {jitcache.get(name).compile(80).key for name in ("scale", "scale.cu", path, str(path), "~/scale.cu")}
    assert len(keys) == 1


def test_a_users_template_wins_over_a_builtin_except_in_ops(write):
    assert jitcache.get("rmsnorm") is jitcache.ops.rmsnorm
    jitcache.configure(path=write("rmsnorm.cu", FILL).parent)
    assert repr(jitcache.get("rmsnorm")) == "<Kernel fill of rmsnorm.cu>"
    assert repr(jitcache.ops.rmsnorm) == "<Operator rmsnorm>"


def test_the_working_directory_does_not_shadow_a_builtin(write, monkeypatch):
    write("rmsnorm", FILL)
    monkeypatch.chdir(write("rmsnorm.cu", FILL).parent)
    assert jitcache.get("rmsnorm") is jitcache.ops.rmsnorm


@pytest.mark.parametrize(("typed", "meant"), [("rms_norm", "rmsnorm"), ("scael", "scale")])
def test_an_unknown_name_suggests_the_nearest(write, typed, meant):
    jitcache.configure(path=write("scale.cu", SCALE).parent)
    with pytest.raises(jitcache.TemplateError, match=f"Did you mean '{meant}'"):
        jitcache.get(typed)


def test_an_operator_takes_no_parameters():
    with pytest.raises(jitcache.TemplateError, match="built-in operator"):
        jitcache.get("rmsnorm", T="float16")
