use pgretry_sql::{Control, Statements, Strings};

#[test]
fn transaction_control_is_read_only_in_its_exact_forms() {
    for (sql, wanted) in [
        ("SELECT 'COMMIT'", Some(Control::None)),
        ("PREPARE transaction AS SELECT 1", Some(Control::None)),
        ("start transaction read only", Some(Control::Begin)),
        ("END WORK AND NO CHAIN", Some(Control::Commit { chain: false })),
        ("COMMIT AND CHAIN", Some(Control::Commit { chain: true })),
        ("abort", Some(Control::Rollback { chain: false })),
        ("ROLLBACK TRANSACTION TO a", Some(Control::RollbackTo)),
        ("RELEASE a", Some(Control::Savepoint)),
        ("PREPARE TRANSACTION 'x'", None),
        ("COMMIT PREPARED 'x'", None),
        ("COMMIT TO a", None),
        ("ROLLBACK AND", None),
    ] {
        let statement = Statements::new(sql.as_bytes(), Strings::Standard).only().unwrap();
        assert_eq!(Control::of(&statement), wanted, "{sql}");
    }
}
