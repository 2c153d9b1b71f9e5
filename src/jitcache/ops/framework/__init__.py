"""What all operators share: the class, plans, variants and row layouts."""
