//! Text on its way into pgretry's own SQL, and out of a reply.

/// `text` as an SQL string. It holds no semicolon or dollar sign, by which the drivers' files find
/// statements and placeholders.
pub fn literal(text: &str) -> String {
    let escaped = text.chars().map(|c| match c {
        '\'' | '\\' | ';' | '$' => format!("\\x{:02x}", u32::from(c)),
        _ => c.to_string(),
    });
    format!("E'{}'", escaped.collect::<String>())
}

/// A reply that is not JSON gives null.
pub fn json(reply: Option<String>) -> serde_json::Value {
    serde_json::from_str(&reply.unwrap_or_default()).unwrap_or_default()
}

/// A server's address as the log gives it.
pub fn host_and_port(host: &str, port: impl std::fmt::Display) -> String {
    let is_bare_ipv6 = host.contains(':') && !host.starts_with('[');
    if is_bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}
