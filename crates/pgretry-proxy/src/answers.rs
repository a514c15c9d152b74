//! Answering a server's requests for a password.

use pgretry_cluster::error::Fault;
use pgretry_connect::ChannelBinding;
use pgretry_session::Frame;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    self, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};

use super::credential::{Lack, refusal};

const UNBOUND: &str = "channel_binding=require, and the server did not bind the login to TLS";

pub(super) struct Answers<'a> {
    pub(super) user: &'a [u8],
    pub(super) password: Option<&'a [u8]>,
    pub(super) may_go_unchecked: bool,
    pub(super) channel_binding: ChannelBinding,
    /// The hash of the server's certificate.
    pub(super) binding: Option<Vec<u8>>,
    pub(super) stage: Stage,
}

pub(super) enum Stage {
    Unasked,
    Scram(Box<ScramSha256>),
    Answered,
    Accepted,
}

impl Answers<'_> {
    /// The reply to the body of an Authentication message, if it needs one.
    pub(super) async fn to(&mut self, request: &[u8]) -> Result<Option<Frame>, Fault> {
        let odd = || refusal("the server's request for a password is out of order or malformed");
        let failed = |why| refusal(&format!("SCRAM with the server failed: {why}"));
        let (code, data) = request.split_first_chunk().ok_or_else(odd)?;
        let must_bind = self.channel_binding == ChannelBinding::Require;
        let password = self.password.ok_or_else(|| Fault::from(Lack::Password));
        let reply = |parts: &[&[u8]]| Some(Frame::new(b'p', parts));
        let stage = std::mem::replace(&mut self.stage, Stage::Answered);
        Ok(match (u32::from_be_bytes(*code), stage) {
            (0 | 3 | 5, Stage::Unasked) if must_bind => return Err(refusal(UNBOUND)),
            (0, Stage::Unasked) if !self.may_go_unchecked => return Err(Lack::Trust.into()),
            (0, Stage::Unasked | Stage::Answered) => {
                self.stage = Stage::Accepted;
                None
            }
            (3, Stage::Unasked) => reply(&[password?, b"\0"]),
            (5, Stage::Unasked) => {
                let hash = md5_hash(self.user, password?, data.try_into().map_err(|_| odd())?);
                reply(&[hash.as_bytes(), b"\0"])
            }
            (10, Stage::Unasked) => {
                let (mechanism, binding) = self.choose(data)?;
                let scram = ScramSha256::new(password?, binding);
                let length = (scram.message().len() as u32).to_be_bytes();
                let first = reply(&[mechanism.as_bytes(), b"\0", &length, scram.message()]);
                self.stage = Stage::Scram(scram.into());
                first
            }
            (11, Stage::Scram(mut scram)) => {
                // The server chooses how long the hashing takes.
                let data = data.to_vec();
                let hashing =
                    tokio::task::spawn_blocking(move || scram.update(&data).map(|()| scram));
                let scram = hashing.await.map_err(|_| odd())?.map_err(failed)?;
                let last = reply(&[scram.message()]);
                self.stage = Stage::Scram(scram);
                last
            }
            (12, Stage::Scram(mut scram)) => scram.finish(data).map(|()| None).map_err(failed)?,
            (2 | 7 | 9, _) => return Err(refusal("the server asks for GSSAPI or SSPI")),
            _ => return Err(odd()),
        })
    }

    fn choose(&self, offer: &[u8]) -> Result<(&'static str, sasl::ChannelBinding), Fault> {
        let offers = |name: &str| offer.split(|byte| *byte == 0).any(|one| one == name.as_bytes());
        let binding = self.binding.clone();
        match binding.filter(|_| self.channel_binding != ChannelBinding::Disable) {
            Some(hash) if offers(SCRAM_SHA_256_PLUS) => {
                Ok((SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(hash)))
            }
            _ if self.channel_binding == ChannelBinding::Require => Err(refusal(UNBOUND)),
            _ if !offers(SCRAM_SHA_256) => Err(refusal("the server does not offer SCRAM-SHA-256")),
            Some(_) => Ok((SCRAM_SHA_256, sasl::ChannelBinding::unrequested())),
            None => Ok((SCRAM_SHA_256, sasl::ChannelBinding::unsupported())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_server_that_has_begun_scram_must_prove_that_it_knows_the_password() {
        for next in [&b"\0\0\0\0"[..], b"\0\0\0\x03", b"\0\0\0\x0cv=AAAA"] {
            let mut answers = Answers {
                user: b"app",
                password: Some(b"secret"),
                may_go_unchecked: true,
                channel_binding: ChannelBinding::Prefer,
                binding: None,
                stage: Stage::Unasked,
            };
            answers.to(b"\0\0\0\x0aSCRAM-SHA-256\0\0").await.unwrap();
            answers.to(next).await.unwrap_err();
        }
    }
}
