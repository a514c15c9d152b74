//! The password file: lines of `host:port:database:user:password`.

use std::path::Path;

use crate::input::{self, MIB};
use crate::output;

/// The file's text. Like libpq, this warns of a file that it cannot use, and goes on without it.
pub(super) fn read(path: &Path) -> Option<String> {
    let metadata = path.metadata().ok()?;
    #[cfg(unix)]
    if std::os::unix::fs::PermissionsExt::mode(&metadata.permissions()) & 0o077 != 0 {
        let path = path.display();
        output::note(format_args!("warning: {path} is ignored, for others can read it; chmod 600"));
        return None;
    }
    let warn = |error: &_| output::note(format_args!("warning: password file ignored: {error:#}"));
    input::text_file(path, MIB).inspect_err(warn).ok()
}

/// The password on the first line that matches host, port, database and user.
pub(super) fn find(text: &str, wanted: [&str; 4]) -> Option<String> {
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
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_escaped_entry_is_found(fields in prop::array::uniform5(r"[a:\\* é]{0,6}")) {
            let line = fields.each_ref().map(|f| f.replace('\\', r"\\").replace(':', r"\:"));
            let [host, port, database, user, password] = fields;
            prop_assert_eq!(find(&line.join(":"), [&host, &port, &database, &user]), Some(password));
        }
    }
}
