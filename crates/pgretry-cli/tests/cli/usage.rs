use std::fs::File;

use crate::support::{docs, finish, pgretry, run};

const COMMANDS: [&str; 12] = [
    "exec",
    "explain",
    "rules",
    "doctor",
    "ledger",
    "ledger sql",
    "ledger install",
    "ledger status",
    "ledger prune",
    "resolve",
    "relay",
    "completions",
];

#[tokio::test]
async fn each_command_has_an_example_and_its_flags_are_in_the_manual() {
    let manual = std::fs::read_to_string(docs("cli.md")).unwrap();
    for command in COMMANDS {
        let args: Vec<_> = command.split(' ').chain(["-h"]).collect();
        let help = run(&mut pgretry(&args)).await.exits(0).says("--json");
        let (options, examples) = help.stdout.split_once("\nExample").expect(command);
        assert!(examples.contains(&format!("pgretry {command}")), "{command}");
        for flag in options.split_whitespace().filter(|word| word.starts_with("--")) {
            let flag = flag.trim_end_matches(|c: char| !c.is_alphabetic());
            assert!(manual.contains(&format!("`{flag}")), "{command} {flag} is not in docs/cli.md");
        }
    }
}

#[tokio::test]
async fn completions_know_the_flags() {
    for shell in ["bash", "zsh", "fish"] {
        run(&mut pgretry(&["completions", shell])).await.exits(0).says("sqlstate");
    }
}

#[tokio::test]
async fn no_color_turns_colour_off() {
    let mut command = pgretry(&["explain", "40001"]);
    run(&mut command).await.hides("\x1b");
    run(command.env("CLICOLOR_FORCE", "1")).await.says("\x1b[");
    run(command.env("NO_COLOR", "1")).await.exits(0).hides("\x1b");
}

#[tokio::test]
async fn a_closed_pipe_is_no_error() {
    for args in [&["rules"][..], &["rules", "--json"], &["completions", "bash"], &["--help"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let ran = finish(pgretry(args).stdout(writer).spawn().unwrap()).await.exits(0);
        assert_eq!(ran.stderr, "");
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_full_disk_is_an_error() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    run(pgretry(&["rules"]).stdout(full)).await.exits(1).says("cannot write");
}

#[tokio::test]
async fn wrong_usage_shows_no_password_and_no_control_character() {
    for stray in ["postgres://app:hunter2@db/shop", "host=db password='a hunter2'", "\x1b]0;x\x07"]
    {
        let ran = run(&mut pgretry(&["rules", stray])).await.exits(2);
        ran.says("unexpected argument").hides("hunter2").hides("\x1b").hides("\x07");
    }
    let mut help = pgretry(&["exec", "--help"]);
    run(help.env("DATABASE_URL", "password=hunter2")).await.says("DATABASE_URL").hides("hunter2");
}
