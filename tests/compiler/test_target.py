import pytest

from jitcache import ArgumentError
from jitcache.compiler import gpus
from jitcache.compiler.target import Target, parse_list

SPELLINGS = {
    "sm_90": ["sm_90", "90", "9.0", "SM90", "compute_90", " sm 90 ", 90, 9.0, (9, 0), "H20", "NVIDIA H100 80GB HBM3"],
    "sm_90a": ["9.0a", "sm_90a", "90A", "9.0a+PTX"],
    "sm_120": [
        "12.0",
        "120",
        "RTX 5090",
        "rtx5090",
        "NVIDIA GeForce RTX 5090 D",
        "RTX PRO 6000 Blackwell Server Edition",
    ],
    "sm_100f": ["10.0f"],
    "sm_60": ["P100", "Tesla P100-PCIE-16GB"],
    "sm_61": ["Quadro P5000", "GTX 1080 Ti"],
    "sm_75": ["Quadro RTX 6000", "Tesla T4"],
    "sm_80": ["NVIDIA A100-SXM4-80GB"],
    "sm_86": ["A10", "RTX A6000"],
    "sm_89": ["L4", "l40s", "NVIDIA RTX 6000 Ada Generation"],
}


@pytest.mark.parametrize(("typed", "target"), [(each, target) for target, forms in SPELLINGS.items() for each in forms])
def test_a_target_is_read_as_people_type_it(typed, target):
    assert str(Target.parse(typed)) == target
    assert list(map(str, parse_list(typed))) == [target]


NAMES = {
    50: "GTX 950M; geforce 940m",
    52: "NVIDIA GeForce GTX TITAN X; GeForce GTX 950; GRID M60-8Q",
    61: "TITAN X (Pascal); 1080TI; GRID P40-24Q; NVIDIA P104-100",
    70: "GRID V100DX-16Q; Tesla V100-SXM2-32GB; V100 32",
    75: "Turing; GRID RTX6000P-24Q; NVIDIA GeForce RTX 2070 Super with Max-Q Design; NVIDIA CMP 50HX; NVIDIA T400E",
    80: "NVIDIA A100-SXM4-40GB MIG 1g.5gb; A100 80GB PCIe MIG 1c.3g.40gb; GRID A100D-2-20C; NVIDIA PG509-210; "
    "NVIDIA A100-PG509-200; NVIDIA A800 80GB PCIe LC; A100 80 GB; A100 40; "
    "GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-5d5ba0d6-d33d-2b2c-524d-9e3d8d2b8a77)",
    86: "NVIDIA A10-24Q; NVIDIA RTXA6000-48Q; NVIDIA RTX A400; NVIDIA GeForce MX570 A; NVIDIA GeForce RTX 3050 OEM",
    87: "Jetson Orin Nano; Ampere+Tegra",
    89: "NVIDIA GeForce RTX 3050 A Laptop GPU; NVIDIA RTX 4000 SFF Ada Generation; NVIDIA RTX6000-Ada-48Q; ada",
    90: "H100 80; H200 141; GH200 120; NVIDIA H20 NVL16; NVIDIA H100XM-80C; H100 MIG 1g.10gb+me; Hopper+PTX",
    103: "NVIDIA B300 SXM6 AC",
    120: "NVIDIA RTX 6000D; NVIDIA GeForce RTX 5090 D v2; NVIDIA RTX PRO 500 Blackwell Generation Laptop GPU; "
    "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition",
}


@pytest.mark.parametrize("sm", NAMES)
def test_each_kind_of_name_gives_one_sm(sm):
    for name in NAMES[sm].split("; "):
        assert (name, Target.parse(name), parse_list(name)) == (name, Target(sm), [Target(sm)])


@pytest.mark.parametrize(
    ("typed", "sms"),
    [
        ("Ampere Ada;Blackwell", [80, 86, 89, 100, 103, 120, 121]),
        ("H100 Blackwell", [90, 100, 103, 120, 121]),
        ("L4 80", [89, 80]),
        ("H100 8.0", [90, 80]),
        ("H100 sm_80", [90, 80]),
        ("RTX 3080 10.0", [86, 100]),
        ("L4 RTX PRO 6000 Quadro RTX 6000", [89, 120, 75]),
    ],
)
def test_a_name_does_not_swallow_the_next_target(typed, sms):
    assert [target.sm for target in parse_list(typed)] == sms


def test_an_architecture_of_several_sms_is_not_one_target():
    with pytest.raises(ArgumentError, match="sm_80 and sm_86"):
        Target.parse("Ampere")


@pytest.mark.parametrize("typed", ["Tesla K80", "B400", "RTX 6090", "A100G", "MI300X"])
def test_an_unknown_gpu_gets_no_hint_of_another_generation(typed):
    with pytest.raises(ArgumentError, match=r"knows\. Write one"):
        parse_list(typed)


def test_every_listed_name_reads_as_its_own_sm():
    assert {name: gpus.sm_of(name) for name in gpus.SM_BY_NAME} == gpus.SM_BY_NAME


def test_the_turing_gpus_without_tensor_cores_are_known_by_their_drivers_names():
    without = ["NVIDIA GeForce GTX 1660 SUPER", "gtx1650ti", "NVIDIA T400 4GB", "Quadro T2000 with Max-Q Design"]
    without += ["NVIDIA T1200 Laptop GPU", "NVIDIA GeForce MX450", "NVIDIA CMP 30HX"]
    names = [*without, "Tesla T4", "NVIDIA T4G", "Quadro RTX 4000", "Quadro RTX 6000", "NVIDIA GeForce RTX 2060"]
    assert set(map(gpus.sm_of, names)) == {75}
    assert list(filter(gpus.lacks_tensor_cores, names)) == without


@pytest.mark.parametrize(
    "typed", ["8.0;8.9 9.0+PTX", "A100, L4,H100;", "Tesla A100 RTX 4090 sm_90", ["8.0", "89 90"], (80, 89, 90)]
)
def test_a_list_is_split_without_splitting_names(typed):
    assert [target.sm for target in parse_list(typed)] == [80, 89, 90]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("RTX 5900", "Did you mean 'RTX 5"),
        ("RTX 6000", r"'Quadro RTX 6000' \(sm_75\) or .*'RTX 6000 Ada' \(sm_89\)"),
        ("Hoper", "Did you mean 'Hopper'"),
        ("sm_80a", "start at sm_90a"),
        ("12", "reads as sm_12"),
        (" ; ", "no target"),
    ],
)
def test_a_mistyped_target_is_explained(typed, message):
    with pytest.raises(ArgumentError, match=message):
        parse_list(typed)


@pytest.mark.parametrize(
    ("target", "sms"),
    [
        ("80", [80, 86, 89]),
        ("86", [86, 89]),
        ("87", [87]),
        ("60", [60, 61]),
        ("90a", [90]),
        ("100a", [100]),
        ("100f", [100, 103]),
        ("120f", [120, 121]),
        ("121", [121]),
    ],
)
def test_where_a_cubin_runs(target, sms):
    devices = (60, 61, 62, 75, 80, 86, 87, 89, 90, 100, 101, 103, 110, 120, 121)
    assert [sm for sm in devices if Target.parse(target).runs_on(sm)] == sms


def test_plain_ptx_runs_on_later_gpus_and_specific_ptx_does_not():
    assert Target(90).ptx_runs_on(120)
    assert not Target(90).ptx_runs_on(89)
    assert not Target(90, "a").ptx_runs_on(120)
