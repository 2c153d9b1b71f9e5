import pytest
from support import finish, python, start_python


@pytest.mark.parametrize(
    "fault",
    [
        "os.dup2(os.open('/dev/full', os.O_WRONLY), 2)",
        "reader, writer = os.pipe(); os.dup2(writer, 2); os.close(reader)",
        "os.close(2)",
        "sys.stderr.close()",
        "sys.stderr = None",
        "import logging; logging.basicConfig(); sys.stderr.close()",
    ],
)
def test_a_warning_that_cannot_be_printed_changes_neither_the_output_nor_the_exit_status(fault):
    code = f"from jitcache import log; {fault}; log.warning('a fault'); print('done')"
    assert finish(start_python(code, PYTHONUNBUFFERED="")).stdout == "done\n"


def test_a_signal_handler_can_read_the_counters_in_the_middle_of_an_update():
    code = """
        import faulthandler, signal
        from jitcache import counters
        seen = []
        signal.signal(signal.SIGUSR1, lambda *_: seen.append(jitcache.stats()["loads"]))
        def trace(*_):
            signal.raise_signal(signal.SIGUSR1)
            return trace
        faulthandler.dump_traceback_later(30, exit=True)
        sys.settrace(trace); counters.add("loads"); sys.settrace(None)
        print(json.dumps(sorted(set(seen))))
    """
    assert python(code) == [0, 1]
