"""`warmup --tune`: check and time the operators' variants on this GPU. Only this package needs torch."""
