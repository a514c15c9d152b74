"""The certificates and passwords of a throwaway cluster."""

import base64
import hashlib
import hmac
import secrets

from harness.environment import as_server, output_of
from rig.sandbox import FOLDER, NODES

AUTHORITY = FOLDER / "authority.crt"
PASSWORD = secrets.token_hex(16)
ADMIN_PASSWORD = secrets.token_hex(16)

SCRAM_ITERATIONS = 128
"""Far below the default, so that the clients' logins leave the CPU to the clusters."""


def make_certificates() -> None:
    def issue(name: str, *options: str) -> None:
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        files = ["-keyout", f"{FOLDER}/{name}.key", "-out", f"{FOLDER}/{name}.crt"]
        subject = ["-subj", f"/CN={name}"]
        output_of("openssl", "req", "-x509", *key, *files, *subject, *options, **as_server())

    issue("authority")
    for name, address in NODES.items():
        issue(
            name,
            *("-CA", str(AUTHORITY), "-CAkey", f"{FOLDER}/authority.key"),
            *("-addext", "basicConstraints=CA:FALSE"),
            # Loopback is the address of HAProxy.
            *("-addext", f"subjectAltName=IP:{address},IP:127.0.0.1"),
        )


def scram_verifier() -> str:
    """PASSWORD as pg_authid stores it. Only PostgreSQL 16 and later can set the iterations."""
    salt = secrets.token_bytes(16)
    salted = hashlib.pbkdf2_hmac("sha256", PASSWORD.encode(), salt, SCRAM_ITERATIONS)
    stored = hashlib.sha256(hmac.digest(salted, b"Client Key", "sha256")).digest()
    server = hmac.digest(salted, b"Server Key", "sha256")
    parts = (base64.b64encode(part).decode() for part in (salt, stored, server))
    return "SCRAM-SHA-256${}:{}${}:{}".format(SCRAM_ITERATIONS, *parts)


def server_url(*hosts: str) -> str:
    """With no password, which the proxy takes from its clients."""
    return f"postgres://app@{','.join(hosts)}/shop?sslmode=verify-full&sslrootcert={AUTHORITY}"


def loopback_url(port: int) -> str:
    return f"postgres://app@127.0.0.1:{port}/shop?sslmode=disable"
