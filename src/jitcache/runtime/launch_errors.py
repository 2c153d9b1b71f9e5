"""Say why a launch cannot be made, in terms of this kernel and this device."""

from typing import TYPE_CHECKING

from jitcache.artifacts.artifact import Artifact, metadata_of
from jitcache.driver_api import Error
from jitcache.errors import LaunchError
from jitcache.runtime.driver import DriverError
from jitcache.runtime.platform import TO_FIND_A_FAULT
from jitcache.tracing import active_tracer
from jitcache.wording import indented, printable

if TYPE_CHECKING:
    from jitcache.runtime.devices import Device

# After one of these the context is lost, and every later call repeats it.
_STICKY: dict[int, str] = {
    Error.ILLEGAL_ADDRESS: "accessed memory out of bounds",
    Error.MISALIGNED_ADDRESS: "made a misaligned access",
    Error.INVALID_ADDRESS_SPACE: "used an address in the wrong memory space",
    Error.ILLEGAL_INSTRUCTION: "ran an illegal instruction",
    Error.INVALID_PC: "jumped to an invalid address",
    Error.HARDWARE_STACK_ERROR: "overflowed its stack",
    Error.ASSERT: "failed an assertion",
    Error.LAUNCH_TIMEOUT: "ran past the display watchdog's limit",
    Error.LAUNCH_FAILED: "trapped or faulted",
    Error.ECC_UNCORRECTABLE: "met a hardware memory error",
    Error.CONTAINED: "made an invalid access to a peer GPU, or met a hardware error",
    Error.TENSOR_MEMORY_LEAK: "exited without freeing its tensor memory",
}
_RESTART = "This process cannot use the GPU again: restart it."
_CAUSES: dict[int, str] = {
    Error.MPS_CLIENT_TERMINATED: f"The MPS server has terminated this client. {_RESTART}",
    Error.EXTERNAL_DEVICE: f"A device outside CUDA reported an error while the GPU was waiting for it. {_RESTART}",
    Error.NO_BINARY_FOR_GPU: "The code was built for {target}, which does not run on sm_{sm}. "
    "Build it for this GPU: jitcache warmup --arch sm_{sm}",
    Error.INVALID_IMAGE: "This driver does not accept code from NVRTC {nvrtc}. Update it, or use an older NVRTC.",
    Error.UNSUPPORTED_PTX_VERSION: "PTX from NVRTC {nvrtc} is too new for this driver. "
    "Update it, or install an NVRTC that knows sm_{sm}.",
    Error.INVALID_PTX: "The driver cannot compile the PTX for {target}. Install an NVRTC that knows sm_{sm}.",
    Error.JIT_COMPILER_NOT_FOUND: "The driver lacks its PTX compiler. Install an NVRTC that knows sm_{sm}.",
    Error.OUT_OF_MEMORY: "The GPU has no memory left for the kernel's code and its threads' stacks. "
    "Call jitcache.warmup() before the framework takes all of it.",
    Error.INVALID_HANDLE: "The stream was destroyed, or belongs to another device.",
    Error.INVALID_CONTEXT: "The stream belongs to another device, or the context was destroyed.",
    Error.CONTEXT_IS_DESTROYED: "Something reset the device, and the loaded kernels went with it.",
    Error.DEINITIALIZED: "The driver is shutting down, as it does while the process exits.",
    Error.INVALID_VALUE: "The kernel may require a certain block or cluster size.",
    Error.LAUNCH_OUT_OF_RESOURCES: "The block needs more registers than the GPU has. Use fewer threads.",
    Error.COOPERATIVE_LAUNCH_TOO_LARGE: "Fewer blocks fit than its occupancy says, as under MPS. Use a smaller grid.",
    Error.INVALID_CLUSTER_SIZE: "This GPU has no room for such a cluster. Any from sm_90 takes up to 8 blocks.",
    Error.STREAM_CAPTURE_UNSUPPORTED: "This is not allowed while a CUDA graph is being captured. "
    "Call jitcache.warmup(), or launch once, before the capture.",
    Error.STREAM_CAPTURE_INVALIDATED: "Earlier work spoiled the graph capture on this stream.",
    Error.STREAM_CAPTURE_IMPLICIT: "The default stream cannot be used while another is being captured. "
    "Launch on the capturing stream.",
}
_LIMITS = (
    Error.INVALID_VALUE,
    Error.LAUNCH_OUT_OF_RESOURCES,
    Error.COOPERATIVE_LAUNCH_TOO_LARGE,
    Error.INVALID_CLUSTER_SIZE,
)


def launch_error(error: DriverError, verb: str, artifact: Artifact, device: "Device", ran: bool = False) -> LaunchError:
    """Word a failed load or launch. `ran` says that the error came from waiting for this very kernel."""
    metadata = metadata_of(artifact)
    subject = f"{metadata.entry if metadata.symbol else metadata.name} on {device}"
    if error.fault:
        return LaunchError(printable(f"cannot {verb} {subject}:\n{indented(error.fault)}"))
    if error.code in _STICKY and ran:
        advice = TO_FIND_A_FAULT.format(sm=device.sm)
        cause = f"It {_STICKY[error.code]}, and this process cannot use the GPU again. {advice}"
        return LaunchError(f"{subject} faulted: {error.args[0]}.\n  {cause}")
    if error.code in _STICKY:
        cause = (
            f"This is a sticky error from earlier work: some kernel before this one {_STICKY[error.code]}. "
            "Restart with JITCACHE_SYNC=1 and CUDA_LAUNCH_BLOCKING=1 to find it."
        )
    else:
        nvrtc = "{}.{}".format(*metadata.nvrtc)
        cause = _CAUSES.get(error.code, "").format(target=artifact.target, sm=device.sm, nvrtc=nvrtc)
    worded = LaunchError(f"cannot {verb} {subject}: {error.args[0]}.\n  {cause}".rstrip())
    worded._does_not_fit = error.code in _LIMITS
    return worded


def refuse_tracer(what: str) -> None:
    if tracer := active_tracer():
        raise LaunchError(
            f"{tracer} cannot see {what}, and would leave it out of its graph. "
            "Call it from a function that is wrapped with jitcache.custom_op."
        )


def is_fault(error: Exception) -> bool:
    """Whether a load or a launch went wrong, as opposed to being refused for passing one of the GPU's limits."""
    return isinstance(error, LaunchError) and not error._does_not_fit
