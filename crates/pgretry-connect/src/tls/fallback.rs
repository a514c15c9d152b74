//! When a refused login is tried again with the other encryption that `sslmode` allows.

use std::io;

use rustls::CertificateError;

/// Whether one try to connect uses TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encryption {
    /// It does not ask for TLS.
    Disable,
    /// It asks, and goes on in plain text if the server has none.
    Prefer,
    /// It fails without TLS.
    Require,
}

/// A failed login that the other encryption might mend. A wrong password is none, so that it is
/// not sent twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The server refused it, as pg_hba.conf does.
    ByServer,
    /// The server's certificate is one that libpq would refuse as well.
    OfCertificate,
    /// pgretry gave the login up for a reason of its own.
    ByClient,
}

impl Refusal {
    /// Reads the SQLSTATE of a server's error.
    pub fn of_sqlstate(sqlstate: &str) -> Option<Self> {
        (sqlstate == "28000").then_some(Self::ByServer)
    }

    /// Reads the error of a TLS handshake.
    pub fn of_handshake(error: &io::Error) -> Option<Self> {
        libpq_fails_too(error).then_some(Self::OfCertificate)
    }
}

/// The encryption of each try to log in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tries {
    /// What to try first.
    pub first: Encryption,
    pub(super) second: Option<Encryption>,
}

impl Tries {
    /// One try, without TLS.
    pub const PLAIN: Self = Self { first: Encryption::Disable, second: None };

    /// What to try next, if anything, after a first try that ended up with the encryption `used`.
    pub fn second(self, used: Encryption, refusal: Refusal) -> Option<Encryption> {
        // What pgretry cannot do over TLS, libpq may, so that is no reason to drop the encryption.
        let may_go_plain = refusal != Refusal::ByClient;
        self.second
            .filter(|second| *second != used && (*second != Encryption::Disable || may_go_plain))
    }
}

/// Whether a handshake failed at a certificate that libpq would refuse as well. After any other
/// failure libpq may have encrypted, since it has more algorithms, so plain text is no way out.
fn libpq_fails_too(error: &io::Error) -> bool {
    use CertificateError::{
        Expired, ExpiredContext, NotValidYet, NotValidYetContext, Revoked, UnknownIssuer,
    };
    matches!(
        error.get_ref().and_then(|inner| inner.downcast_ref()),
        Some(rustls::Error::InvalidCertificate(
            UnknownIssuer
                | Revoked
                | Expired
                | ExpiredContext { .. }
                | NotValidYet
                | NotValidYetContext { .. }
        ))
    )
}

#[cfg(test)]
mod tests {
    use super::Encryption::{Disable, Prefer, Require};
    use super::Refusal::{ByClient, ByServer, OfCertificate};
    use super::Tries;

    #[test]
    fn a_second_try_differs_from_the_first_and_drops_tls_only_where_libpq_would() {
        let allow = Tries { first: Disable, second: Some(Require) };
        let prefer = Tries { first: Prefer, second: Some(Disable) };
        let require = Tries { first: Require, second: None };
        for (tries, used, refusal, expected) in [
            (allow, Disable, ByServer, Some(Require)),
            (allow, Disable, ByClient, Some(Require)),
            (prefer, Require, ByServer, Some(Disable)),
            (prefer, Require, OfCertificate, Some(Disable)),
            (prefer, Require, ByClient, None),
            (prefer, Disable, ByServer, None),
            (require, Require, ByServer, None),
        ] {
            assert_eq!(tries.second(used, refusal), expected, "{tries:?} {used:?} {refusal:?}");
        }
    }
}
