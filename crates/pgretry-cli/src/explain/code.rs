//! Finds the SQLSTATE that a report states. Five digits alone are no code: process ids, ports and
//! row ids look the same.

use pgretry_core::Policy;

use super::fields::without_quotations;
use super::message::Found;
use super::{known, pattern};

pub(super) const CODE: &str = "[0-9A-Z]{5}";

/// Tells a code from a word such as EPIPE or ERROR.
pub(super) fn is_plausible(code: &str) -> bool {
    code != "00000" && (code == "XXUUU" || code.contains(|c: char| c.is_ascii_digit()))
}

pub(super) fn is_documented(code: &str) -> bool {
    let policy = Policy::default();
    policy.rules().flat_map(|rule| rule.sqlstates()).any(|known| code.starts_with(known))
}

/// A code that is called one, nearest to the message first.
pub(super) fn labelled(found: &Found) -> Option<String> {
    let label = pattern!(
        r#"(?x)
        (?: \b(?i:sql[\ _]?state(?:_?code)?|state_code|pgcode|(?:error[\ _]?|original)?code|SQL\ Error) | 'C' )
        ["'`]?[\ \t]*(?::|=>?)?[\ \t]*(?:Some\(\s*)?(?:SqlState\(\s*(?:E|Other\())?["'`\[(]?
        ({CODE})\b"#
    );
    let all_in = |text| {
        let codes = label.captures_iter(text).map(|found| found[1].to_owned());
        codes.filter(|code| is_plausible(code))
    };
    let suffix = pattern!(r"\((?:SQLSTATE|pgsql error):? ({CODE})\)|[,;] SQLSTATE:? ({CODE})$");
    let message = without_quotations(&found.message);
    let suffix = suffix.captures_iter(&message).last();
    let suffix = suffix.and_then(|parts| Some(parts.get(1).or(parts.get(2))?.as_str().to_owned()));
    // lib/pq ends its message with the bare code.
    let bare = pattern!(r" \(({CODE})\)$").captures(&found.message).map(|end| end[1].to_owned());
    let suffix =
        suffix.or(bare.filter(|code| found.before.ends_with("pq: ") && is_documented(code)));
    found.code.clone().or_else(|| all_in(&found.before).last()).or(suffix).or_else(|| {
        let next_error = pattern!(r"\b(?:ERROR|FATAL|PANIC):  ").find(&found.after);
        all_in(&found.after[..next_error.map_or(found.after.len(), |next| next.start())]).next()
    })
}

/// A bare code before the severity, where `%e` in `log_line_prefix` and some SQL tools put it.
pub(super) fn in_line_prefix(found: &Found) -> Option<String> {
    let line = found.before.rsplit('\n').next()?;
    let bare = pattern!(r"\b({CODE})\b[\]: ]+(?:[A-Za-z]+Error: )?(?:ERROR|FATAL|PANIC): +$");
    let code = bare.captures(line)?.get(1)?;
    let could_be_a_process = code.as_str().bytes().all(|byte| byte.is_ascii_digit())
        && !pattern!(r"\[[0-9]+\].* $").is_match(&line[..code.start()]);
    (!could_be_a_process && is_documented(code.as_str())).then(|| code.as_str().to_owned())
}

/// The code that an exception's name or a well-known message points to.
pub(super) fn inferred(found: &Found) -> Option<&'static str> {
    let exception = pattern!(
        r"(?:\.errors\.|\.exceptions\.|PG::|DatabaseError\(\s*|Error class: )([A-Za-z_]+)"
    );
    let mut names = exception.captures_iter(&found.before);
    names
        .find_map(|name| known::by_exception(&name[1]))
        .or_else(|| found.before.contains("PG::InternalError").then_some("XX000"))
        .or_else(|| known::by_opening(&found.message))
        .or_else(|| known::by_passage(&without_quotations(&found.message)))
}
