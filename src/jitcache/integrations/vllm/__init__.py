"""The vLLM plugin. vLLM calls `register` in each of its processes, wherever jitcache is installed."""

from jitcache.compat import hook


def register() -> None:
    if hook.is_installed():
        from jitcache.integrations.vllm import plugin

        plugin.start()
