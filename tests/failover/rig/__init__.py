"""Races pgretry and its alternatives through the faults of a real Patroni cluster."""
