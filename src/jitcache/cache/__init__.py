"""A content-addressed store that ranks share. It knows keys and bytes, and nothing of CUDA."""
