"""flash-attention's `dropout_layer_norm`, as TGI calls it for inference."""

from typing import Any

from jitcache import ops
from jitcache.compat.signatures import refuse

__all__ = ["dropout_add_ln_fwd"]


def dropout_add_ln_fwd(
    x0: Any,
    residual: Any,
    gamma: Any,
    beta: Any,
    rowscale: Any,
    colscale: Any,
    x0_subset: Any,
    z_subset: Any,
    dropout_p: float,
    epsilon: float,
    rowscale_const: float,
    z_numrows: int,
    generator: Any,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> tuple[Any, Any, None, Any, Any]:
    """Returns (z, x, dmask, mu, rsigma). `z_numrows` and `generator` matter only with what is refused."""
    refuse(
        "dropout_add_ln_fwd",
        rowscale=rowscale is not None,
        colscale=colscale is not None,
        x0_subset=x0_subset is not None,
        z_subset=z_subset is not None,
        dropout_p=dropout_p != 0,
        rowscale_const=rowscale_const != 1,
        residual_in_fp32=residual_in_fp32 and x0.dtype.itemsize != 4,
    )
    z, x, mu, rsigma = ops.residual_norm(x0, residual, gamma, beta, epsilon, is_rms_norm)
    return z, x, None, mu, rsigma
