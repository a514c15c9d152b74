//! The cryptography behind TLS: ring, and ECDSA on P-521, which ring lacks and OpenSSL has.

use std::sync::{Arc, LazyLock};

use p521::ecdsa::signature::hazmat::PrehashVerifier;
use p521::ecdsa::{Signature, VerifyingKey};
use rustls::SignatureScheme;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{
    AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm, alg_id,
};
use sha2::{Digest, Sha256, Sha384, Sha512};

pub(super) fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        // Deprecated for its lack of post-quantum key exchange; the other provider needs a long C build.
        #[allow(deprecated)]
        let mut provider = rustls::crypto::ring::default_provider();
        let WebPkiSupportedAlgorithms { all, mapping } = provider.signature_verification_algorithms;
        let handshake = (SignatureScheme::ECDSA_NISTP521_SHA512, &P521[..1]);
        provider.signature_verification_algorithms = WebPkiSupportedAlgorithms {
            all: [all, &P521].concat().leak(),
            mapping: [mapping, &[handshake]].concat().leak(),
        };
        provider.into()
    });
    PROVIDER.clone()
}

/// A handshake uses the first. Certificates use any.
static P521: [&dyn SignatureVerificationAlgorithm; 3] = [
    &EcdsaP521 { id: alg_id::ECDSA_SHA512, hash: |message| Sha512::digest(message).to_vec() },
    &EcdsaP521 { id: alg_id::ECDSA_SHA384, hash: |message| Sha384::digest(message).to_vec() },
    &EcdsaP521 { id: alg_id::ECDSA_SHA256, hash: |message| Sha256::digest(message).to_vec() },
];

#[derive(Debug)]
struct EcdsaP521 {
    id: AlgorithmIdentifier,
    hash: fn(&[u8]) -> Vec<u8>,
}

impl SignatureVerificationAlgorithm for EcdsaP521 {
    fn verify_signature(
        &self,
        public_key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let key = VerifyingKey::from_sec1_bytes(public_key).map_err(|_| InvalidSignature)?;
        let signature = Signature::from_der(signature).map_err(|_| InvalidSignature)?;
        key.verify_prehash(&(self.hash)(message), &signature).map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        alg_id::ECDSA_P521
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.id
    }
}
