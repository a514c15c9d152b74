"""Runs unmodified PostgreSQL clients through `pgretry proxy`, and judges them."""
