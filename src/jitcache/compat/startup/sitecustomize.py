"""On the PYTHONPATH of `jitcache run`: run the sitecustomize that this one hides, then install the redirect."""

import importlib.machinery
import importlib.util
import os
import sys


def _install() -> None:
    try:
        from jitcache.compat import install
    except (ImportError, SyntaxError, TypeError):
        print(f"jitcache: {sys.executable} cannot import jitcache, so nothing is redirected in it.", file=sys.stderr)
    else:
        install()


def _run_the_next() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    spec = importlib.machinery.PathFinder.find_spec(
        "sitecustomize", [p for p in sys.path if os.path.abspath(p) != here]
    )
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    try:
        _run_the_next()  # first, since it may be what puts jitcache on the path
    finally:
        if os.environ.get("_JITCACHE_COMPAT"):
            _install()
