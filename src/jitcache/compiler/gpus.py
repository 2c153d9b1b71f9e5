"""Compute capabilities by GPU name, and what each one offers a kernel."""

import re

# The Turing GPUs that have none. They accept the instructions, and run them slowly on their other units.
_WITHOUT_TENSOR_CORES = (
    "GTX 1630, GTX 1650, GTX 1660, MX450, MX550, T400, T500, T550, T600, T1000, T1200, T2000, CMP 30HX"
)
_NAMES = {
    50: "M10, GTX 750",
    52: "M4, M40, M60, M4000, M5000, M6000, GTX 950, GTX 960, GTX 970, GTX 980",
    53: "Jetson Nano, TX1",
    60: "P100, GP100",
    61: "P4, P6, P40, P400, P600, P620, P1000, P2000, P2200, P4000, P5000, P6000, Titan Xp, "
    "GT 1030, GTX 1050, GTX 1060, GTX 1070, GTX 1080",
    62: "TX2",
    70: "V100, V100S, GV100, Titan V",
    72: "Xavier",
    75: "T4, T4G, Titan RTX, Quadro RTX 4000, Quadro RTX 5000, Quadro RTX 6000, Quadro RTX 8000, "
    f"RTX 2060, RTX 2070, RTX 2080, {_WITHOUT_TENSOR_CORES}",
    80: "A30, A100, A800",
    86: "A2, A10, A10G, A16, A40, A2000, A4000, A4500, A5000, A5500, A6000, "
    "RTX 3050, RTX 3060, RTX 3070, RTX 3080, RTX 3090",
    87: "Orin",
    89: "L2, L4, L20, L40, L40S, RTX 2000 Ada, RTX 4000 Ada, RTX 4500 Ada, RTX 5000 Ada, RTX 5880 Ada, "
    "RTX 6000 Ada, RTX 4050, RTX 4060, RTX 4070, RTX 4080, RTX 4090",
    90: "H20, H100, H200, H800, GH200",
    100: "B100, B200, GB200",
    103: "B300, GB300",
    110: "Thor",
    120: "RTX PRO 2000, RTX PRO 4000, RTX PRO 4500, RTX PRO 5000, RTX PRO 6000, "
    "RTX 5050, RTX 5060, RTX 5070, RTX 5080, RTX 5090",
    121: "GB10, DGX Spark",
}
SM_BY_NAME = {name: sm for sm, names in _NAMES.items() for name in names.split(", ")}

# Words around a model's name that never change its SM, as in "NVIDIA A100-SXM4-80GB".
_DECORATION = (
    r"nvidia|geforce|tesla|quadro|jetson|agx|nano|nx|rtx|gtx|ti|super|d|laptop|gpu|generation|blackwell|"
    r"server|workstation|edition|with|max|q|design|pcie|nvl|sxm\d?|hbm\d?e?|\d+gb?|3e"
)

_SHARED_KIB = {70: 96, 72: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 101: 227, 103: 227, 110: 227}


def sm_of(name: str) -> int | None:
    """The SM of a GPU named as people or `nvidia-smi` do."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    longest_first = sorted(SM_BY_NAME, key=len, reverse=True)
    for known in longest_first:
        model = re.sub(r"^[rg]tx (?=\d{4}$)", "", known.lower()).replace(" ", " ?")
        if re.fullmatch(rf"(?:(?:{_DECORATION}) ?)*{model}(?: ?(?:{_DECORATION}))*", " ".join(words)):
            return SM_BY_NAME[known]
    return None


def lacks_tensor_cores(name: str) -> bool:
    """Whether this names a Turing GPU that has none. Only its name tells it from the others of sm_75."""
    models = (each.split()[-1].replace("MX", "MX ?") for each in _WITHOUT_TENSOR_CORES.split(", "))
    return bool(re.search(rf"(?:\b|gtx)(?:{'|'.join(models)})(?![0-9])", name.replace("_", " "), re.IGNORECASE))


def shared_memory_limit(sm: int) -> int:
    """The most shared memory, in bytes, that a block can opt in to."""
    return 1024 * _SHARED_KIB.get(sm, 48 if sm < 70 else 99)
