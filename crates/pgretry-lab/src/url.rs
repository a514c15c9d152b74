//! Just enough of `postgres://` URLs to find and replace the host.

use std::net::SocketAddr;
use std::ops::Range;

use crate::error::{Error, Result};

/// Gives `url` with its host and port replaced by `addr`. Text that is no URL comes back unchanged.
///
/// ```
/// let url = pgretry_lab::with_addr("postgres://app@db/shop", ([127, 0, 0, 1], 6000).into());
/// assert_eq!(url, "postgres://app@127.0.0.1:6000/shop");
/// ```
pub fn with_addr(url: &str, addr: SocketAddr) -> String {
    let mut url = url.to_owned();
    if let Some(hosts) = hosts(&url) {
        url.replace_range(hosts, &addr.to_string());
    }
    url
}

fn hosts(url: &str) -> Option<Range<usize>> {
    let rest = url.strip_prefix("postgres://").or_else(|| url.strip_prefix("postgresql://"))?;
    let authority = rest.split(['/', '?']).next()?;
    let start = url.len() - rest.len();
    Some(start + authority.rfind('@').map_or(0, |at| at + 1)..start + authority.len())
}

/// The one TCP host and port in `url`. Errors do not quote it, for it may hold a password.
pub(crate) fn host_and_port(url: &str) -> Result<(String, u16)> {
    let refuse =
        |why| Error::new(format!("the URL {why}; write postgres://user@host:port/database"));
    let range = hosts(url).ok_or_else(|| refuse("does not start with postgres://"))?;
    let (hosts, tail) = (&url[range.clone()], &url[range.end..]);
    let overrides =
        |pair: &str| ["host=", "hostaddr=", "port="].iter().any(|k| pair.starts_with(k));
    if tail.split(['?', '&']).skip(1).any(overrides) {
        return Err(refuse("has its host or port in a parameter"));
    }
    let (host, port) = match hosts.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, port),
        _ => (hosts, "5432"),
    };
    if host.is_empty() || hosts.contains([',', '%']) {
        return Err(refuse("must name exactly one TCP host"));
    }
    let port = port.parse().map_err(|_| refuse("has a bad port"))?;
    Ok((host.trim_matches(['[', ']']).to_owned(), port))
}
