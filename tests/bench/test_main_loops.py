import re

import pytest
from support import ROOT, finish, loop_counts, python, sass, start

# Each turn loads a vector, may skip a square root, and runs an inner loop of two products three times.
LISTING = """
        /*0000*/  MOV R0, RZ ;
.L_x_0:
        /*0010*/  LDG.E.128 R4, [R2] ;
        /*0020*/  @P1 BRA `(.L_x_1) ;
        /*0030*/  MUFU.SQRT R4, R4 ;
.L_x_1:
        /*0040*/  IADD3 R9, R8.reuse, 0x30, RZ ;
.L_x_2:
        /*0050*/  LDSM.16.M88.4 R12, [R8] ;
        /*0060*/  HMMA.16816.F32 R16, R12, R4, R16 ;
        /*0070*/  HMMA.16816.F32 R20, R12, R6, R20 ;
        /*0080*/  IADD3 R8, R8, 0x10, RZ ;
        /*0090*/  ISETP.NE.AND P0, PT, R8, R9, PT ;
        /*00a0*/  @P0 BRA `(.L_x_2) ;
        /*00b0*/  @P2 BRA `(.L_x_0) ;
        /*00c0*/  EXIT ;
"""


def test_a_turn_leaves_out_optional_arithmetic_and_repeats_an_inner_loop():
    turn = loop_counts.main_loop(sass.parse(LISTING))
    assert (turn["instructions"], turn["MUFU"], loop_counts.flop(turn)) == (4 + 3 * 6, 0, 6 * 4096)
    assert (turn["vector_load_bytes"], turn["shared_bytes"]) == (512, 3 * 512)


def test_an_inner_loop_of_unknown_length_is_refused_and_not_taken_for_the_main_one():
    with pytest.raises(loop_counts.UncountableError, match="trip count"):
        loop_counts.main_loop(sass.parse(LISTING.replace("0x30", "R1")))


def test_each_main_loop_on_an_a100_is_within_its_limits(lasting_cache):
    printed = finish(start(ROOT / "bench/main_loops.py", 80)).stdout
    counted = re.findall(r"(?m)^\| (.+?) \| sm_80 \|", printed)
    assert counted == ["attention", "float16 experts", "FP8 experts", "4-bit linear", "FP8 linear"]


def test_attention_is_counted_over_its_whole_tile_and_a_broken_limit_is_named(lasting_cache):
    code = """
        import main_loops
        from support import loop_counts
        loop = main_loops.product(main_loops.WORKLOADS["attention"], 80)
        main_loops.ATTENTION_LIMITS[80] = 1
        tile = 16 * loop.params["BlockN"] * main_loops.HEAD_SIZE
        print(json.dumps([loop_counts.flop(loop.turn), tile, main_loops.many_tokens("attention", 80).problems]))
    """
    flop, tile, (problem,) = python(code, PYTHONPATH=ROOT / "bench")
    assert flop == 2 * 2 * tile
    assert problem.endswith("instructions for 4096 FLOP, over 1")
