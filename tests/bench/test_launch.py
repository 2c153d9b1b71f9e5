from support import ROOT, finish, start


def test_each_timed_path_delivers_its_arguments():
    printed = finish(start(ROOT / "bench/launch.py", "--rounds=1")).stdout
    assert printed.count("target: at most") == 4
