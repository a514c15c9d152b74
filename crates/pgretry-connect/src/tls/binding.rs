//! Channel binding of the type `tls-server-end-point` (RFC 5929).

use sha2::{Digest, Sha256, Sha384, Sha512};
use x509_cert::Certificate;
use x509_cert::der::Decode;

/// The hash of a certificate in DER. There is none if its signature names no hash function.
pub fn end_point_hash(certificate: &[u8]) -> Option<Vec<u8>> {
    let algorithm = Certificate::from_der(certificate).ok()?.signature_algorithm.oid.to_string();
    let rsa = algorithm.strip_prefix("1.2.840.113549.1.1.");
    let ecdsa = algorithm.strip_prefix("1.2.840.10045.4.");
    Some(match (rsa, ecdsa) {
        // SHA-256 also stands in for MD5 and SHA-1.
        (Some("4" | "5" | "11"), _) | (_, Some("1" | "3.2")) => {
            Sha256::digest(certificate).to_vec()
        }
        (Some("12"), _) | (_, Some("3.3")) => Sha384::digest(certificate).to_vec(),
        (Some("13"), _) | (_, Some("3.4")) => Sha512::digest(certificate).to_vec(),
        _ => return None,
    })
}
