"""Which installed CUDA binaries run on which GPU, found without loading or importing them."""
