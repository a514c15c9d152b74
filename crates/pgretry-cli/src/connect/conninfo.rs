//! libpq's two forms of connection string. tokio-postgres has a parser too, but it refuses
//! `sslrootcert` and `verify-full`, and cannot say which settings were left out.
//!
//! No error quotes a value: in a mistyped string, any of them may be part of the password.

use anyhow::{Context, bail, ensure};
use percent_encoding::percent_decode_str;

/// Keywords and their values, in the order given.
pub(super) type Pairs = Vec<(String, String)>;

pub(super) fn parse(text: &str) -> anyhow::Result<Pairs> {
    let text = text.trim();
    match ["postgresql://", "postgres://"].iter().find_map(|scheme| text.strip_prefix(scheme)) {
        Some(rest) => url(rest),
        None => keywords(text),
    }
}

fn url(text: &str) -> anyhow::Result<Pairs> {
    let mut pairs = Pairs::new();
    let mut add = |key: &str, value: &str| -> anyhow::Result<()> {
        if !value.is_empty() {
            pairs.push((decode(key)?, decode(value)?));
        }
        Ok(())
    };

    let (login, rest) = split_login(text);
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, dbname) = rest.split_once('/').unwrap_or((rest, ""));
    ensure!(!dbname.contains('@'), "in a URL's password write / as %2F, and in its path @ as %40");
    let addresses = authority.split(',').map(split_port).collect::<anyhow::Result<Vec<_>>>()?;
    let (hosts, ports): (Vec<_>, Vec<_>) = addresses.into_iter().unzip();

    add("user", user)?;
    add("password", password)?;
    add("host", &hosts.join(","))?;
    add("port", &ports.join(","))?;
    add("dbname", dbname)?;
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        match parameter.split_once('=').context("a parameter of the URL has no =")? {
            ("ssl", "true") => add("sslmode", "require")?,
            (key, value) => add(key, value)?,
        }
    }
    Ok(pairs)
}

/// Splits at the @ before the hosts. A password may hold a bare @ or ?, and a parameter an @.
fn split_login(text: &str) -> (&str, &str) {
    let authority = text.split('/').next().unwrap_or_default();
    let Some(first) = authority.find('@') else { return ("", text) };
    if authority[..first].split_once('?').is_some_and(|(_, query)| query.starts_with("user=")) {
        return ("", text);
    }
    let hosts = authority[first..].split('?').next().unwrap_or_default();
    let last = first + hosts.rfind('@').unwrap_or_default();
    (&text[..last], &text[last + 1..])
}

fn split_port(address: &str) -> anyhow::Result<(&str, &str)> {
    let Some(bracketed) = address.strip_prefix('[') else {
        return Ok(address.split_once(':').unwrap_or((address, "")));
    };
    let (host, rest) = bracketed.split_once(']').context("an IPv6 address has no closing ]")?;
    Ok((host, rest.strip_prefix(':').unwrap_or(rest)))
}

fn decode(text: &str) -> anyhow::Result<String> {
    let decoded = percent_decode_str(text).decode_utf8().ok().filter(|text| !text.contains('\0'));
    Ok(decoded.context("a %-escape in the URL is not UTF-8 text; write % itself as %25")?.into())
}

fn keywords(mut text: &str) -> anyhow::Result<Pairs> {
    let mut pairs = Pairs::new();
    while !text.is_empty() {
        let pair = text.split_once('=').map(|(key, rest)| (key.trim_end(), rest.trim_start()));
        let Some((key, rest)) = pair.filter(|(key, _)| is_keyword(key)) else {
            bail!(
                "expected postgres://user@host:port/dbname, or pairs such as host=db user=app \
                 with 'quotes' around a value that has spaces"
            );
        };
        let (value, rest) = value(rest)?;
        pairs.push((key.to_owned(), value));
        text = rest.trim_start();
    }
    Ok(pairs)
}

fn is_keyword(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// The value at the start of `text`, and what follows it.
fn value(text: &str) -> anyhow::Result<(String, &str)> {
    let quoted = text.starts_with('\'');
    let mut chars = text[usize::from(quoted)..].chars();
    let mut value = String::new();
    loop {
        match chars.next() {
            Some('\\') => value.extend(chars.next()),
            Some('\'') if quoted => break,
            Some(c) if quoted || !c.is_ascii_whitespace() => value.push(c),
            None if quoted => bail!("a quoted value has no closing quote"),
            _ => break,
        }
    }
    Ok((value, chars.as_str()))
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;

    use super::parse;

    fn flat(text: &str) -> String {
        let pairs = parse(text).unwrap();
        pairs.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn urls_give_their_parts() {
        for (url, parts) in [
            ("postgres://", ""),
            ("postgresql://a:1,[::1]:2,c/d", "host=a,::1,c port=1,2, dbname=d"),
            ("postgres://u:p@ss@h/d", "user=u password=p@ss host=h dbname=d"),
            ("postgres://u:p?s@s@h?user=a@b", "user=u password=p?s@s host=h user=a@b"),
            ("postgres://h?user=a@b", "host=h user=a@b"),
            ("postgres://%2Frun%2Fpg/d?ssl=true", "host=/run/pg dbname=d sslmode=require"),
            ("postgres:///d?host=/run/pg", "dbname=d host=/run/pg"),
        ] {
            assert_eq!(flat(url), parts);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_password_survives_both_forms(password in "[^\0]{1,20}") {
            let wanted = format!("user=u password={password} host=h");
            let encoded = utf8_percent_encode(&password, NON_ALPHANUMERIC);
            prop_assert_eq!(&flat(&format!("postgres://u:{encoded}@h")), &wanted);
            let escaped = password.replace('\\', r"\\").replace('\'', r"\'");
            prop_assert_eq!(&flat(&format!("user = u password='{escaped}' host=h")), &wanted);
        }

        #[test]
        fn no_error_quotes_the_string(text in r"(postgres://)?([\[\]:/@?&=%,' \\é]|%ff|secret){0,12}") {
            if let Err(error) = parse(&text) {
                let message = format!("{error:#}");
                prop_assert!(!message.contains("secret"));
            }
        }
    }
}
