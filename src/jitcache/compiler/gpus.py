"""Compute capabilities by GPU name, and what each one offers a kernel."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from jitcache.wording import suggest

# The Turing GPUs that have none. They accept the instructions, and run them slowly on their other units.
_WITHOUT_TENSOR_CORES = (
    "GTX 1630, GTX 1650, GTX 1660, MX450, MX550, T400, T400E, T500, T550, T600, T1000, T1200, T2000, CMP 30HX"
)
_NAMES = {
    50: "M10, M1000M, M1200, M2000M, K620, K1200, K2200, GTX 750, GTX 950M, GTX 960M, 840M, 930M, 940M, 940MX, "
    "MX110, MX130",
    52: "M4, M6, M40, M60, M2000, M2200, M4000, M5000, M6000, GTX 950, GTX 960, GTX 970, GTX 980, GTX 965M, "
    "GTX 970M, GTX 980M, GTX Titan X",
    53: "Jetson Nano, TX1",
    60: "P100, GP100",
    61: "P4, P6, P40, P400, P500, P520, P600, P620, P1000, P2000, P2200, P3000, P3200, P4000, P4200, P5000, P5200, "
    "P6000, P102-100, P104-100, P106-100, Titan Xp, Titan X (Pascal), MX150, MX230, MX250, MX330, MX350, "
    "GT 1010, GT 1030, GTX 1050, GTX 1060, GTX 1070, GTX 1080",
    62: "TX2",
    70: "V100, V100S, GV100, Titan V",
    72: "Xavier",
    75: "T4, T4G, T10, Titan RTX, Quadro RTX 3000, Quadro RTX 4000, Quadro RTX 5000, Quadro RTX 6000, RTX 8000, "
    f"GRID RTX 6000, CMP 40HX, CMP 50HX, RTX 2060, RTX 2070, RTX 2080, {_WITHOUT_TENSOR_CORES}",
    80: "A30, A100, A100A, A800, AX800, PG506, PG509, CMP 170HX",
    86: "A2, A10, A10G, A10M, A16, A40, A400, A500, A1000, A2000, A3000, A4000, A4000H, A4500, A5000, A5500, A6000, "
    "CMP 70HX, CMP 90HX, MX570, MX570 A, RTX 2050, RTX 3050, RTX 3060, RTX 3070, RTX 3080, RTX 3090",
    87: "Orin",
    89: "L2, L4, L20, L40, L40G, L40S, RTX 500 Ada, RTX 1000 Ada, RTX 2000 Ada, RTX 2000E Ada, RTX 3000 Ada, "
    "RTX 3500 Ada, RTX 4000 Ada, RTX 4000 SFF Ada, RTX 4500 Ada, RTX 5000 Ada, RTX 5880 Ada, RTX 6000 Ada, "
    "RTX 3050 A, RTX 4050, RTX 4060, RTX 4070, RTX 4080, RTX 4090",
    90: "H20, H100, H200, H800, GH200",
    100: "B100, B200, GB200",
    103: "B300, GB300",
    107: "VR NVL72",
    110: "Thor",
    120: "RTX PRO 500, RTX PRO 1000, RTX PRO 2000, RTX PRO 3000, RTX PRO 4000, RTX PRO 4500, RTX PRO 5000, "
    "RTX PRO 5500, RTX PRO 6000, RTX 6000D, RTX 5050, RTX 5060, RTX 5070, RTX 5080, RTX 5090",
    121: "GB10, DGX Spark",
}
SM_BY_NAME = {name: sm for sm, names in _NAMES.items() for name in names.split(", ")}

# The architectures' names, with the SMs that they stand for in TORCH_CUDA_ARCH_LIST.
ARCHITECTURES = {
    "Maxwell": (50, 52),
    "Maxwell+Tegra": (53,),
    "Pascal": (60, 61),
    "Volta": (70,),
    "Volta+Tegra": (72,),
    "Turing": (75,),
    "Ampere": (80, 86),
    "Ampere+Tegra": (87,),
    "Ada": (89,),
    "Ada Lovelace": (89,),
    "Hopper": (90,),
    "Blackwell": (100, 103, 120, 121),
    "Blackwell+Tegra": (110,),
}

# Words around a model's name that never change its SM, as in "NVIDIA A100-SXM4-80GB".
_DECORATION = (
    r"nvidia|geforce|tesla|quadro|grid|jetson|tegra|agx|nano|nx|rtx|gtx|dgx|hgx|ti|super|d|v2|oem|laptop|mobile|"
    r"embedded|gpu|generation|server|workstation|edition|with|max|q|design|sff|active|ac|lc|dc|pcie|nvl(?:\d\d?)?|"
    r"sxm\d?|hbm\d?e?|[1-9]\d{0,2} ?g(?:i?b)?|3e|pg\d{3} \d{3}"
)
# What may end a name: a MIG slice, a vGPU profile with its board's letters, or a memory size with no unit.
_ENDING = (
    r" mig(?: \dc)? \dg \d+gb(?: me| all| gfx)*|(?:x|dx|xm|l|p)?(?: \d)? \d+(?:[abcq]|cme)|"
    r" (?:4|6|8|10|11|12|16|20|24|32|40|48|64|94|96|141|144|180|192|288|480)"
)
# The memory sizes that are also SMs. After any other model, such a number is the next target of a list.
_SIZE_LIKE_AN_SM = re.compile(r"\b([ah][18]00(?: pcie| sxm\d?)?) 80\b(?! ?g)|\b(gh200) 120\b(?! ?g)")

_MOST_HINTS = 5
_TURING = 75

_SHARED_KIB = {70: 96, 72: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 101: 227, 103: 227, 110: 227}


def sm_of(name: str) -> int | None:
    """The SM of a GPU named as people or `nvidia-smi` do."""
    name = re.sub(r"^gpu \d+:|\(uuid: [^)]*\)|\((?:r|tm)\)", "", name.strip().lower())
    if re.search(r"(?<![a-z0-9])\d+\.\d", name):  # a compute capability, so this is a list
        return None
    text = _SIZE_LIKE_AN_SM.sub(r"\1\2", " ".join(_words(name)))
    squeezed = text.replace(" ", "")
    for model, sm in _models():
        if model.replace(" ?", "") in squeezed:
            own = [words.lower() for words, sms in ARCHITECTURES.items() if sm in sms]
            around = "|".join([_DECORATION, *own, *(["lovelace"] if sm == 89 else [])])
            board = r"(?: \d{3})?" if model.startswith("pg") else ""
            # Words that are run together can be split in many ways, so the repeats are bounded.
            if re.fullmatch(rf"(?:(?:{around}) ?){{,6}}{model}{board}(?: ?(?:{around})){{,10}}(?:{_ENDING})?", text):
                return sm
    return None


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


@functools.cache
def _models() -> list[tuple[str, int]]:
    """A pattern for each model, the longest first. A GeForce's number needs no "RTX" before it."""
    names = {re.sub(r"^[RG]TX (?=\d{4}$|\d+M$)", "", name): sm for name, sm in SM_BY_NAME.items()}
    return [(" ?".join(_words(name)), names[name]) for name in sorted(names, key=len, reverse=True)]


def architecture(name: str) -> tuple[int, ...]:
    """The SMs of an architecture such as `Ampere`, or none."""
    typed = name.strip().lower().removesuffix("+ptx")
    return next((sms for known, sms in ARCHITECTURES.items() if known.lower() == typed), ())


def hint(name: str) -> str:
    """A question that names what was perhaps meant, with a leading space; or nothing.

    Models that are a character apart are often generations apart, so only a name cut short or transposed gets one.
    """
    if not re.search(r"\d", name) and (near := suggest(name, ARCHITECTURES)):
        return near
    words = [word for word in _words(name) if word not in ("nvidia", "geforce", "tesla")]
    longer = [known for known in SM_BY_NAME if words and set(words) <= set(_words(known))]
    transposed = [known for known in SM_BY_NAME if sorted("".join(words)) == sorted("".join(_words(known)))]
    meant = [f"{known!r} (sm_{SM_BY_NAME[known]})" for known in longer or transposed]
    return f" Did you mean {' or '.join(meant)}?" if 0 < len(meant) <= _MOST_HINTS else ""


def lacks_tensor_cores(name: str) -> bool:
    """Whether this names a Turing GPU that has none. Only its name tells it from the others of sm_75."""
    models = (each.split()[-1].replace("MX", "MX ?") for each in _WITHOUT_TENSOR_CORES.split(", "))
    return bool(re.search(rf"(?:\b|gtx)(?:{'|'.join(models)})(?![0-9])", name.replace("_", " "), re.IGNORECASE))


def shared_memory_limit(sm: int) -> int:
    """The most shared memory, in bytes, that a block can opt in to."""
    return 1024 * _SHARED_KIB.get(sm, 48 if sm < 70 else 99)


class Feature(NamedTuple):
    found_on: str  # for messages
    is_on: Callable[[int], bool]  # of an SM


F16_MMA = Feature("tensor cores", lambda sm: sm >= 70)  # float16, in Volta's m8n8k4 at least
TURING_MMA = Feature("tensor cores of sm_75 or later", lambda sm: sm >= 75)  # float16 m16n8k8, fed by ldmatrix
MMA = Feature("sm_80 or later", lambda sm: sm >= 80)  # m16n8k16 on tensor cores, fed by ldmatrix and cp.async
# On sm_90 and sm_100, FP8 `mma.sync` is only conversions and a 16-bit one.
FP8_MMA = Feature("sm_89 or sm_120 or sm_121", lambda sm: sm in (89, 120, 121))
DP2A = Feature("sm_61 to sm_75", lambda sm: 61 <= sm < 80)  # later SMs have it too, and tensor cores for every type
HOPPER = Feature("sm_90", lambda sm: sm == 90)


class DeviceCaps(NamedTuple):
    """What a GPU offers a kernel. Variants are chosen by this, and never by an SM's number."""

    features: frozenset[Feature]
    shared_limit: int  # the most bytes of shared memory for one block

    @staticmethod
    @functools.cache
    def of(sm: int, name: str = "") -> "DeviceCaps":
        """The capabilities of the GPU with this name, or else those that are usual for its SM."""
        features = frozenset(each for each in (F16_MMA, TURING_MMA, MMA, FP8_MMA, DP2A, HOPPER) if each.is_on(sm))
        if sm == _TURING and lacks_tensor_cores(name):
            features -= {F16_MMA, TURING_MMA}
        return DeviceCaps(features, shared_memory_limit(sm))

    @staticmethod
    @functools.cache
    def all_of(sm: int) -> tuple["DeviceCaps", ...]:
        """The capabilities of each kind of GPU with this SM, the usual first. A build host must serve them all."""
        names = [name for name, own in SM_BY_NAME.items() if own == sm]
        return tuple(dict.fromkeys(DeviceCaps.of(sm, name) for name in ("", *names)))
