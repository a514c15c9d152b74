//! Service files: sections of `keyword=value` lines, each under its `[name]`.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

use crate::conninfo::Pairs;
use crate::read::{self, MIB};
use crate::variable::variable;

/// libpq has one such folder built in: that of Debian, of the PostgreSQL project's RPMs, of
/// Alpine, of Fedora, of Homebrew (two), or of a build from source.
const SHARED_FOLDERS: [&str; 7] = [
    "/etc/postgresql-common",
    "/etc/sysconfig/pgsql",
    "/etc/postgresql",
    "/etc",
    "/opt/homebrew/etc/postgresql",
    "/usr/local/etc/postgresql",
    "/usr/local/pgsql/etc",
];

/// The settings of the service `name`, from the first file that defines it.
pub(crate) fn find(name: &str) -> anyhow::Result<Pairs> {
    let header = format!("[{name}]");
    let files = files()?;
    for path in files.iter().filter(|path| path.exists()) {
        let text = read::text_file(path, MIB)?;
        if let Some(pairs) = section(&text, &header).with_context(|| path.display().to_string())? {
            return Ok(pairs);
        }
    }
    let files: Vec<_> = files.iter().map(|path| path.display().to_string()).collect();
    bail!("no service file defines {header}; looked for {}", files.join(", "))
}

/// The user's own file, and then the shared ones.
fn files() -> anyhow::Result<Vec<PathBuf>> {
    let named = variable("PGSERVICEFILE")?.map(PathBuf::from);
    // Else a shared service of the same name would stand in for it.
    ensure!(named.as_deref().is_none_or(Path::exists), "PGSERVICEFILE names no file");
    let own = named.or_else(|| Some(env::home_dir()?.join(".pg_service.conf")));
    let folder = variable("PGSYSCONFDIR")?;
    let folders = folder.as_deref().map_or(SHARED_FOLDERS.to_vec(), |folder| vec![folder]);
    let shared = folders.iter().map(|folder| Path::new(folder).join("pg_service.conf"));
    Ok(own.into_iter().chain(shared).collect())
}

fn section(text: &str, header: &str) -> anyhow::Result<Option<Pairs>> {
    let mut lines =
        text.split(['\n', '\r']).map(str::trim).skip_while(|line| !line.starts_with(header));
    if lines.next().is_none() {
        return Ok(None);
    }
    let lines = lines.take_while(|line| !line.starts_with('['));
    let mut pairs = Pairs::new();
    for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let pair = line.split_once('=').with_context(|| format!("a line of {header} has no ="))?;
        let key = pair.0.trim();
        let value = pair.1.trim();
        ensure!(key != "service", "{header} names another service, which is not supported");
        // Unlike in a connection string, the first of two values counts.
        if pairs.iter().all(|(earlier, _)| earlier != key) {
            pairs.push((key.to_owned(), value.to_owned()));
        }
    }
    Ok(Some(pairs))
}

#[cfg(test)]
mod tests {
    use super::section;

    #[test]
    fn a_section_is_found_with_any_line_ending() {
        for ending in ["\n", "\r\n", "\r"] {
            let text = ["# a note", "[a]", "port=1", "[b]", "port=2", ""].join(ending);
            assert_eq!(section(&text, "[b]").unwrap(), Some(vec![("port".into(), "2".into())]));
        }
    }
}
