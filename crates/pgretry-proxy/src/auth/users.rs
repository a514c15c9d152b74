//! The users whose passwords the proxy checks itself.

use std::collections::HashMap;
use std::fmt;

use uuid::Uuid;

use super::scram::ScramVerifier;
use crate::upstream::Passwords;

/// Each password is hashed at the start, which takes milliseconds.
const MAX_USERS: usize = 1000;

/// Names and passwords.
pub struct Users {
    known: HashMap<Vec<u8>, (ScramVerifier, Passwords)>,
    decoy_secret: Uuid,
}

impl Users {
    /// Reads lines of `"name" "password"`, as in PgBouncer's `auth_file`.
    ///
    /// # Errors
    ///
    /// Names the line, and never quotes it.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut known = HashMap::new();
        let text = text.replace("\r\n", "\n");
        for (line, number) in text.split(['\n', '\r']).map(str::trim).zip(1..) {
            if is_comment(line) {
                continue;
            }
            let at_line = |why| format!("line {number}: {why}");
            let (name, user) = read_line(line).map_err(at_line)?;
            if known.insert(name.into_bytes(), user).is_some() {
                return Err(at_line("an earlier line has the same user"));
            } else if known.len() > MAX_USERS {
                return Err(format!("more than the limit of {MAX_USERS} users"));
            }
        }
        if known.is_empty() {
            return Err("it names no user".to_owned());
        }
        Ok(Self { known, decoy_secret: Uuid::new_v4() })
    }

    /// One user, and the random password that stands for its real one on each node.
    pub fn with_one_time_password(user: &str, real: Vec<Option<Vec<u8>>>) -> (Self, String) {
        let password = Uuid::new_v4().simple().to_string();
        let entry = |verifier| (user.into(), (verifier, Passwords::PerNode(real)));
        let known = ScramVerifier::of(&password).map(entry).into_iter().collect();
        (Self { known, decoy_secret: Uuid::new_v4() }, password)
    }

    /// What the user must prove, and what the servers are then told.
    pub(super) fn find(&self, user: &[u8]) -> (ScramVerifier, Passwords) {
        let decoy = || (ScramVerifier::decoy(self.decoy_secret.as_bytes(), user), Passwords::None);
        self.known.get(user).cloned().unwrap_or_else(decoy)
    }
}

fn is_comment(text: &str) -> bool {
    text.is_empty() || text.starts_with(['#', ';'])
}

fn read_line(line: &str) -> Result<(String, (ScramVerifier, Passwords)), &'static str> {
    const FORM: &str = r#"expected "name" "password", each in straight double quotes"#;
    let (name, rest) = quoted(line).ok_or(FORM)?;
    let (password, rest) = quoted(rest).ok_or(FORM)?;
    let is_hex = |text: &str| text.len() == 32 && text.bytes().all(|b| b.is_ascii_hexdigit());
    // PgBouncer's tools write an empty third field.
    if !is_comment(rest.strip_prefix(r#""""#).unwrap_or(rest).trim_start()) {
        return Err(r#"text follows the password; write a " inside it twice"#);
    } else if name.is_empty() || password.is_empty() {
        return Err("the name or the password is empty");
    } else if password.strip_prefix("md5").is_some_and(is_hex) {
        return Err("an MD5 hash cannot check a SCRAM login; write the password itself");
    }
    let (verifier, passwords) = if password.starts_with("SCRAM-SHA-256$") {
        (ScramVerifier::parse(&password), Passwords::None)
    } else {
        (ScramVerifier::of(&password), Passwords::Everywhere(password.into_bytes()))
    };
    Ok((name, (verifier.ok_or("the SCRAM verifier is incomplete")?, passwords)))
}

/// The text in the leading quotes, in which `""` is one quote, and what follows them.
fn quoted(text: &str) -> Option<(String, &str)> {
    let mut inner = String::new();
    let mut rest = text.strip_prefix('"')?;
    loop {
        let (part, after) = rest.split_once('"')?;
        inner.push_str(part);
        let Some(after) = after.strip_prefix('"') else { return Some((inner, after.trim_start())) };
        inner.push('"');
        rest = after;
    }
}

impl fmt::Debug for Users {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Users").field("count", &self.known.len()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_line_ends_and_doubled_quotes_are_read() {
        let users =
            Users::parse("# all\r\n\r\n \"a b\"\t\"x\"\"; y \" ; note\r\"c\" \"z\" \"\"").unwrap();
        assert_eq!(users.find(b"a b").1.for_node(0), Some(&b"x\"; y "[..]));
        assert_eq!(users.find(b"c").1.for_node(0), Some(&b"z"[..]));
        assert_eq!(users.find(b"stranger").1.for_node(0), None);
    }

    #[test]
    fn a_bad_line_is_named_and_never_quoted() {
        for line in [
            "app secret",
            r#""app" "secret"#,
            r#""app" "secret"x""#,
            r#""secret" """#,
            r#""first" "secret""#,
            r#""app" "SCRAM-SHA-256$secret""#,
            r#""secret" "md500000000000000000000000000000000""#,
        ] {
            let error = Users::parse(&format!("\"first\" \"x\"\n{line}")).unwrap_err();
            assert!(error.starts_with("line 2: ") && !error.contains("secret"), "{error}");
        }
    }
}
