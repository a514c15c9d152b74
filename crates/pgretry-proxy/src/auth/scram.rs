//! The server's side of SCRAM-SHA-256 (RFC 5802), with no I/O.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use hmac::{Hmac, KeyInit, Mac};
use postgres_protocol::authentication::sasl::{SCRAM_SHA_256, SCRAM_SHA_256_PLUS};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

const MALFORMED: &str = "a malformed SCRAM message";

/// What checks a password without holding it.
#[derive(Clone)]
pub(super) struct ScramVerifier {
    iterations: u32,
    salt: Vec<u8>,
    stored_key: [u8; 32],
    server_key: [u8; 32],
}

impl ScramVerifier {
    /// Reads the form of `pg_authid.rolpassword`.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (salting, keys) = text.strip_prefix("SCRAM-SHA-256$")?.split_once('$')?;
        let (iterations, salt) = salting.split_once(':')?;
        let (stored, server) = keys.split_once(':')?;
        Some(Self {
            iterations: iterations.parse().ok().filter(|count| *count > 0)?,
            salt: BASE64.decode(salt).ok()?,
            stored_key: BASE64.decode(stored).ok()?.try_into().ok()?,
            server_key: BASE64.decode(server).ok()?.try_into().ok()?,
        })
    }

    pub(super) fn of(password: &str) -> Option<Self> {
        Self::parse(&postgres_protocol::password::scram_sha_256(password.as_bytes()))
    }

    /// No password fits it, and a client cannot tell it from a real user's.
    pub(super) fn decoy(secret: &[u8], user: &[u8]) -> Self {
        let salt = sign(secret, user)[..16].to_vec();
        Self { iterations: 4096, salt, stored_key: [0; 32], server_key: [0; 32] }
    }
}

/// An exchange that waits for the client's proof.
pub(super) struct Challenge {
    /// The server's first message.
    pub(super) message: String,
    client_first: String,
    /// What the client's last message must say before its proof.
    expected: String,
}

impl Challenge {
    /// `binding` is the hash of the proxy's certificate, if channel binding was offered.
    pub(super) fn new(
        verifier: &ScramVerifier,
        mechanism: &[u8],
        first: &[u8],
        binding: Option<&[u8]>,
        nonce: &str,
    ) -> Result<Self, &'static str> {
        let first = str::from_utf8(first).map_err(|_| MALFORMED)?;
        let (flag, bare) = first.split_once(",,").ok_or(MALFORMED)?;
        let bound: &[u8] = match (str::from_utf8(mechanism), flag, binding) {
            (Ok(SCRAM_SHA_256_PLUS), "p=tls-server-end-point", Some(hash)) => hash,
            // With `y` the client says that it saw no offer, so one that was made was removed.
            (Ok(SCRAM_SHA_256), "n", _) | (Ok(SCRAM_SHA_256), "y", None) => &[],
            _ => return Err("a SCRAM mechanism or channel binding that does not fit the offer"),
        };
        let mut fields = bare.strip_prefix("n=").ok_or(MALFORMED)?.split(',');
        let theirs = fields.nth(1).and_then(|field| field.strip_prefix("r=")).ok_or(MALFORMED)?;
        let salt = BASE64.encode(&verifier.salt);
        let iterations = verifier.iterations;
        let channel = BASE64.encode([flag.as_bytes(), b",,", bound].concat());
        Ok(Self {
            message: format!("r={theirs}{nonce},s={salt},i={iterations}"),
            client_first: bare.to_owned(),
            expected: format!("c={channel},r={theirs}{nonce}"),
        })
    }

    /// The server's last message, if the client has proved the password on this channel.
    pub(super) fn check(&self, verifier: &ScramVerifier, last: &[u8]) -> Option<String> {
        let (said, proof) = str::from_utf8(last).ok()?.rsplit_once(",p=")?;
        let extensions = said.strip_prefix(&self.expected)?;
        let mut key: [u8; 32] = BASE64.decode(proof).ok()?.try_into().ok()?;
        let transcript = format!("{},{},{said}", self.client_first, self.message);
        let signature = sign(&verifier.stored_key, transcript.as_bytes());
        for (byte, mask) in key.iter_mut().zip(signature) {
            *byte ^= mask;
        }
        let is_proved = bool::from(Sha256::digest(key)[..].ct_eq(&verifier.stored_key));
        (is_proved && (extensions.is_empty() || extensions.starts_with(','))).then(|| {
            format!("v={}", BASE64.encode(sign(&verifier.server_key, transcript.as_bytes())))
        })
    }
}

fn sign(key: &[u8], message: &[u8]) -> [u8; 32] {
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    mac.chain_update(message).finalize().into_bytes().into()
}

#[cfg(test)]
mod tests {
    use postgres_protocol::authentication::sasl::{ChannelBinding, ScramSha256};

    use super::*;

    fn logs_in(password: &str, mechanism: &str, sees: ChannelBinding, ours: Option<&[u8]>) -> bool {
        let verifier = ScramVerifier::of("right").unwrap();
        let mut client = ScramSha256::new(password.as_bytes(), sees);
        let Ok(challenge) =
            Challenge::new(&verifier, mechanism.as_bytes(), client.message(), ours, "nonce")
        else {
            return false;
        };
        client.update(challenge.message.as_bytes()).unwrap();
        let last = challenge.check(&verifier, client.message());
        last.map(|last| client.finish(last.as_bytes()).unwrap()).is_some()
    }

    #[test]
    fn only_the_right_password_on_the_right_channel_is_a_proof() {
        let bound = |hash: &[u8]| ChannelBinding::tls_server_end_point(hash.to_vec());
        assert!(logs_in("right", SCRAM_SHA_256, ChannelBinding::unrequested(), None));
        assert!(logs_in("right", SCRAM_SHA_256_PLUS, bound(b"ours"), Some(b"ours")));
        assert!(!logs_in("wrong", SCRAM_SHA_256, ChannelBinding::unsupported(), None));
        assert!(!logs_in("right", SCRAM_SHA_256_PLUS, bound(b"other"), Some(b"ours")));
        assert!(!logs_in("right", SCRAM_SHA_256_PLUS, bound(b""), None));
        assert!(!logs_in("right", SCRAM_SHA_256, ChannelBinding::unrequested(), Some(b"ours")));
    }
}
