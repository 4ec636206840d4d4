"""A run's own certificate authority."""

import datetime
import hashlib
import secrets
from dataclasses import dataclass

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

# Sites check this name and not the host's, so the server may move. Only its own authority can sign it.
SERVER_NAME = "server.covey.invalid"

# Devices without a battery start with their clocks years behind. Revoking does not rest on expiry.
_FROM, _UNTIL = (datetime.datetime(year, 1, 1, tzinfo=datetime.UTC) for year in (1970, 2100))


@dataclass(frozen=True, repr=False)
class KeyPair:
    """Both in PEM."""

    certificate: str
    key: str

    @classmethod
    def authority(cls) -> "KeyPair":
        return _issued(f"Covey run {secrets.token_hex(8)}", None, x509.BasicConstraints(True, 0))

    def for_server(self) -> "KeyPair":
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        return _issued(SERVER_NAME, self, usage, x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]))

    def for_site(self, name: str) -> "KeyPair":
        """It is good for a client only, so a site cannot pose as the server."""
        return _issued(name, self, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]))

    def check(self) -> None:
        """Raises ValueError or TypeError unless the two belong together."""
        key = serialization.load_pem_private_key(self.key.encode(), None)
        if key.public_key() != x509.load_pem_x509_certificate(self.certificate.encode()).public_key():
            raise ValueError("the key does not belong to the certificate")


def fingerprint(certificate: str) -> str:
    found = x509.load_pem_x509_certificate(certificate.encode())
    return hashlib.sha256(found.public_bytes(serialization.Encoding.DER)).hexdigest()


def _issued(name: str, signer: KeyPair | None, *extensions: x509.ExtensionType) -> KeyPair:
    key = signing = ec.generate_private_key(ec.SECP256R1())
    subject = issuer = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    if signer:
        loaded = serialization.load_pem_private_key(signer.key.encode(), None)
        assert isinstance(loaded, ec.EllipticCurvePrivateKey)
        signing, issuer = loaded, x509.load_pem_x509_certificate(signer.certificate.encode()).subject
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), _FROM, _UNTIL
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
    pem = serialization.Encoding.PEM
    return KeyPair(
        builder.sign(signing, hashes.SHA256()).public_bytes(pem).decode(),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode(),
    )
