from pathlib import Path

import pytest
from support import FILL, finish, numbered, origins, start_python

import jitcache
from jitcache import settings

SAFETY = ("on_miss", "signing_key", "trusted_keys")


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("dir", "~/my cache", "/home/me/my cache"),
        ("path", "/a::~/b:", ("/a", "/home/me/b")),
        ("lock_timeout", " 2.5 ", 2.5),
        ("compile_timeout", "5m", 300),
        ("sync", "TRUE", True),
        ("sync", "0", False),
        ("max_size", "2GB", 2 * 10**9),
        ("max_size", "2 GiB", 2 << 30),
        ("max_size", "1.5g", 15 * 10**8),
        ("max_size", "500Mi", 500 << 20),
        ("on_miss", "Error\r", "error"),
        ("prebuilt", "/a b:~", ("/a b", "/home/me")),
        ("emulate", "off", None),
    ],
)
def test_variables_are_read_as_people_type_them(monkeypatch, name, text, value):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv(settings.variable(name), text)
    assert getattr(settings.current(), name) == value


def test_an_empty_variable_counts_as_unset(monkeypatch):
    for name in set(settings.Settings._fields) - set(SAFETY):
        monkeypatch.setenv(settings.variable(name), "")
    assert settings.current() == settings.Settings()


@pytest.mark.parametrize("name", SAFETY)
def test_an_empty_safety_setting_is_refused_however_it_is_given(monkeypatch, name):
    for nothing in ("", " ", [], [""]):
        with pytest.raises(jitcache.ArgumentError, match=f"{settings.variable(name)} is empty"):
            jitcache.configure(**{name: nothing})
    monkeypatch.setenv(settings.variable(name), "")
    with pytest.raises(jitcache.ArgumentError, match=f"{settings.variable(name)} is empty"):
        numbered(1).compile(89)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("JITCACHE_TRUSTED_KEY", "TRUSTED_KEYS"),
        ("JITCACHE_TURSTED_KEYS", "TRUSTED_KEYS"),
        ("JITCACHE_PUBLIC_KEY", "TRUSTED_KEYS"),
        ("jitcache_trusted_keys", "TRUSTED_KEYS"),
        ("JITCACHE_ONMISS", "ON_MISS"),
        ("JIT_CACHE_ON_MISS", "ON_MISS"),
        ("JITCAHCE_ON_MISS", "ON_MISS"),
        ("JITCACHE_FROZEN", "ON_MISS"),
        ("JITCACHE_SINGING_KEY", "SIGNING_KEY"),
    ],
)
def test_a_near_miss_of_a_safety_variable_is_an_error_even_on_a_hit(monkeypatch, typed, meant):
    numbered(1).compile(89)
    monkeypatch.setenv(typed, "1")
    with pytest.raises(jitcache.ArgumentError, match=f"{typed} is not a setting. Did you mean JITCACHE_{meant}"):
        numbered(1).compile(89)


def test_any_other_unknown_variable_is_one_warning_unless_kubernetes_set_it(monkeypatch, caplog):
    for name in ("MAXSIZE", "COLOUR", "SERVICE_HOST", "REDIS_SERVICE_PORT", "PORT_6379_TCP_ADDR", "COMPAT"):
        monkeypatch.setenv(f"JITCACHE_{name}", "1")
    monkeypatch.setenv("JITTER", "1")
    assert origins(1, 1) == ["compiled", "memory"]
    assert caplog.messages == [
        "JITCACHE_MAXSIZE is not a setting. Did you mean JITCACHE_MAX_SIZE?",
        "JITCACHE_COLOUR is not a setting.",
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("lock_timeout", "-1"),
        ("lock_timeout", "nan"),
        ("log", "loud"),
        ("max_size", "1,5GB"),
        ("max_size", "2"),
        ("dir", '"/a"'),
    ],
)
def test_a_bad_value_is_named(monkeypatch, name, text):
    monkeypatch.setenv(settings.variable(name), text)
    with pytest.raises(jitcache.ArgumentError, match=f"{settings.variable(name)} is '{text}'; it must be"):
        settings.current()


def test_configure_overrides_the_environment_until_it_is_given_none(cache):
    jitcache.configure(dir=Path("/elsewhere"), path=[Path("/a"), "/b"], sync=True)
    assert (settings.current().dir, settings.current().path) == ("/elsewhere", ("/a", "/b"))
    jitcache.configure(dir=None)
    assert settings.current().dir == str(cache)


def test_a_refused_configure_changes_nothing(cache):
    with pytest.raises(jitcache.ArgumentError, match="JITCACHE_SYNC"):
        jitcache.configure(dir="/elsewhere", sync="perhaps")
    with pytest.raises(jitcache.ArgumentError, match="Did you mean 'emulate'"):
        jitcache.configure(emulator="sm_90")
    assert settings.current().dir == str(cache)


def test_the_log_is_quiet_unless_asked():
    code = f"jitcache.from_source({FILL!r}).compile(%d)"
    assert finish(start_python(code % 80)).stderr == ""
    assert "jitcache: compiled fill for sm_90" in finish(start_python(code % 90, JITCACHE_LOG="INFO")).stderr


def test_dropping_the_log_setting_gives_the_logger_its_level_back(caplog):
    for level, expected in (("info", 1), (None, 0)):
        jitcache.configure(log=level)
        caplog.clear()
        jitcache.from_source(f"__global__ void {level}() {{}}").compile(89)
        assert len(caplog.records) == expected
