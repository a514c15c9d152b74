//! The password file: lines of `host:port:database:user:password`.

use std::path::Path;

use anyhow::{Context, ensure};

use crate::host::{Host, SOCKET_DIRECTORIES};
use crate::read::{self, MIB};
use crate::settings::Settings;

/// The text of `passfile`, or else of `~/.pgpass`. The default holds no password.
#[derive(Clone, Default)]
#[expect(missing_debug_implementations, reason = "it holds passwords")]
pub struct PasswordFile(String);

impl PasswordFile {
    /// An error is only a warning: libpq goes on without a file that it cannot use.
    pub fn read(settings: &Settings) -> anyhow::Result<Self> {
        let path = settings.file("passfile", ".pgpass").filter(|path| path.exists());
        let Some(path) = path else { return Ok(Self::default()) };
        let name = path.display();
        ensure!(is_private(&path), "{name} is ignored, for others can read it; chmod 600");
        read::text_file(&path, MIB).map(Self).context("password file ignored")
    }

    /// The password for this login. The default socket also goes by `localhost`.
    pub fn find(&self, host: &Host, dbname: &str, user: &str) -> Option<String> {
        let name = host.name.as_str();
        let port = host.port.to_string();
        let alias = SOCKET_DIRECTORIES.contains(&name).then_some("localhost");
        alias.into_iter().chain([name]).find_map(|name| find(&self.0, [name, &port, dbname, user]))
    }
}

#[cfg(unix)]
fn is_private(path: &Path) -> bool {
    use std::os::unix::fs::PermissionsExt;
    path.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o077 == 0)
}

#[cfg(not(unix))]
fn is_private(_: &Path) -> bool {
    true
}

/// The password on the first line that matches host, port, database and user.
fn find(text: &str, wanted: [&str; 4]) -> Option<String> {
    text.split(['\n', '\r']).filter(|line| !line.starts_with('#')).find_map(|line| {
        let mut rest = line;
        for wanted in wanted {
            let any = rest.starts_with("*:");
            let (value, after) = field(rest);
            rest = after.filter(|_| any || value == wanted)?;
        }
        Some(field(rest).0)
    })
}

/// The text up to the first colon without a backslash, and what follows that colon.
fn field(text: &str) -> (String, Option<&str>) {
    let mut value = String::new();
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        match c {
            ':' => return (value, Some(chars.as_str())),
            '\\' => value.push(chars.next().unwrap_or('\\')),
            c => value.push(c),
        }
    }
    (value, None)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::find;

    #[test]
    fn the_first_matching_line_wins_and_only_a_bare_star_matches_all() {
        let file =
            "#h:1:d:u:comment\r\n\r\nh:1:d\r\n\\*:1:d:u:star\r\nh:*:d:u:first\r\n*:*:*:*:any";
        assert_eq!(find(file, ["h", "1", "d", "u"]).unwrap(), "first");
        assert_eq!(find(file, ["#h", "1", "d", "u"]).unwrap(), "any");
        assert_eq!(find("# a note\rh:1:d:u:p\r", ["h", "1", "d", "u"]).unwrap(), "p");
        assert_eq!(find("h:1:d:u:p", ["h", "1", "d", "other"]), None);
    }

    proptest! {
        #![proptest_config(crate::seeded::config())]

        #[test]
        fn any_escaped_entry_is_found(fields in prop::array::uniform5(r"[a:\\* é]{0,6}")) {
            let line = fields.each_ref().map(|f| f.replace('\\', r"\\").replace(':', r"\:"));
            let [host, port, database, user, password] = fields;
            prop_assert_eq!(find(&line.join(":"), [&host, &port, &database, &user]), Some(password));
        }
    }
}
