//! The first message of a connection, which has no type byte.

use super::frame::{Frame, Malformed, split_text};
use super::tag::ReplyTag;

/// PostgreSQL's own limit.
const MAX_LEN: usize = 10_000;

const VERSION: u32 = 3 << 16;
const CANCEL: u32 = 80_877_102;
const TLS: u32 = 80_877_103;
const GSS: u32 = 80_877_104;

/// What a new connection asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Opening {
    /// TLS. Another opening follows the answer `N`, or the answer `S` and the handshake.
    Tls,
    /// GSS encryption, likewise.
    Gss,
    /// The end of another session's request. It holds the body of that session's BackendKeyData.
    Cancel(Vec<u8>),
    /// A session.
    Session(Startup),
}

/// A client's startup parameters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Startup {
    parameters: Vec<(Vec<u8>, Vec<u8>)>,
    minor_version: u16,
    /// The protocol extensions that it asks for, none of which the proxy has.
    extensions: Vec<Vec<u8>>,
}

impl Opening {
    /// How many bytes follow these first four.
    ///
    /// # Errors
    ///
    /// A length that PostgreSQL would refuse.
    pub fn length(header: [u8; 4]) -> Result<usize, Malformed> {
        match u32::from_be_bytes(header) as usize {
            length @ 8..=MAX_LEN => Ok(length - 4),
            length => Err(Malformed(format!(
                "a startup message with a length of {length}, where 8 to {MAX_LEN} is allowed"
            ))),
        }
    }

    /// Reads what follows the length.
    ///
    /// # Errors
    ///
    /// Another major version of the protocol, or parameters that do not come in pairs.
    pub fn read(body: &[u8]) -> Result<Self, Malformed> {
        let malformed = || Malformed("a malformed startup message".to_owned());
        let (code, rest) = body.split_first_chunk().ok_or_else(malformed)?;
        match u32::from_be_bytes(*code) {
            TLS => Ok(Self::Tls),
            GSS => Ok(Self::Gss),
            CANCEL => Ok(Self::Cancel(rest.to_vec())),
            code if code >> 16 == 3 => {
                Startup::read(code as u16, rest).map(Self::Session).ok_or_else(malformed)
            }
            code => Err(Malformed(format!(
                "a request for protocol {}.{}, where only 3 is spoken",
                code >> 16,
                code as u16
            ))),
        }
    }

    /// The message that asks for TLS.
    pub fn tls_message() -> Vec<u8> {
        message(TLS, &[])
    }

    /// The message that cancels the request of the session with this BackendKeyData.
    pub fn cancel_message(key: &[u8]) -> Vec<u8> {
        message(CANCEL, key)
    }
}

impl Startup {
    fn read(minor_version: u16, mut rest: &[u8]) -> Option<Self> {
        let mut startup = Self { minor_version, ..Self::default() };
        while rest != [0] {
            let (name, after_name) = split_text(rest).filter(|(name, _)| !name.is_empty())?;
            let (value, after_value) = split_text(after_name)?;
            if name.starts_with(b"_pq_.") {
                startup.extensions.push(name.to_vec());
            } else {
                startup.parameters.push((name.to_vec(), value.to_vec()));
            }
            rest = after_value;
        }
        Some(startup)
    }

    /// Sets a parameter.
    #[must_use]
    pub fn with(mut self, name: &str, value: &[u8]) -> Self {
        self.parameters.retain(|(other, _)| other != name.as_bytes());
        self.parameters.push((name.into(), value.into()));
        self
    }

    /// A parameter, unless it is missing or empty. Of two with one name, the server takes the last.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        let (_, value) = self.parameters.iter().rfind(|(other, _)| other == name.as_bytes())?;
        Some(&value[..]).filter(|value| !value.is_empty())
    }

    /// Each parameter's name and value, as they were sent.
    pub fn parameters(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.parameters.iter().map(|(name, value)| (&name[..], &value[..]))
    }

    /// Whether it asks for the replication protocol, physical or logical.
    pub fn is_replication(&self) -> bool {
        let is_start_of = |word: &[u8], value: &[u8]| word.starts_with(&value.to_ascii_lowercase());
        self.get("replication").is_some_and(|value| {
            ![&b"false"[..], b"off", b"no", b"0"].iter().any(|word| is_start_of(word, value))
        })
    }

    /// Where SQL about this session can be run. Physical replication belongs to no database.
    pub fn database(&self) -> Option<&[u8]> {
        let is_physical = self.is_replication() && self.get("replication") != Some(b"database");
        if is_physical { Some(b"postgres") } else { self.get("database") }
    }

    /// The NegotiateProtocolVersion that a client gets if it asked for more than version 3.0.
    pub fn negotiation(&self) -> Option<Frame> {
        let count = u32::try_from(self.extensions.len()).ok()?.to_be_bytes();
        let names: Vec<u8> =
            self.extensions.iter().flat_map(|name| [name, &[0][..]].concat()).collect();
        (self.minor_version > 0 || !names.is_empty()).then(|| {
            Frame::new(
                ReplyTag::NegotiateProtocolVersion,
                &[&VERSION.to_be_bytes(), &count, &names],
            )
        })
    }

    /// The message that opens this session on a server.
    pub fn message(&self) -> Vec<u8> {
        let pairs = self.parameters.iter().flat_map(|(name, value)| [name, value]);
        let texts: Vec<u8> = pairs.flat_map(|text| text.iter().copied().chain([0])).collect();
        message(VERSION, &[&texts, &[0][..]].concat())
    }
}

fn message(code: u32, rest: &[u8]) -> Vec<u8> {
    let length = u32::try_from(rest.len() + 8).unwrap_or(u32::MAX);
    [&length.to_be_bytes(), &code.to_be_bytes(), rest].concat()
}
