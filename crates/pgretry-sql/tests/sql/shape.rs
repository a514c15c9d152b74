use pgretry_sql::shape;

#[test]
fn the_form_that_fingerprints_hash_stays_the_same() {
    for (sql, wanted) in [
        ("UPDATE t SET a = 1 WHERE c = $1;", "update t set a = ? where c = $1 ; "),
        ("SELECT a::int, j->>'k' FROM s.\"É t\"", "select a : : int , j - > > ? from s . \"é t\" "),
        ("a<=-1 AND b -1 AND (- 1, -2.5)", "a < = ? and b - ? and ( - ? , ? ) "),
        ("SELECT E'a'\n'\\'', 1", "select ? ? , ? "),
        ("X'1f', N'a', U&'a', E'a', 0x1F, 1e5", "x ? , n ? , u & ? , ? , ? , ? "),
    ] {
        assert_eq!(shape(sql), wanted);
    }
}

#[test]
fn literals_comments_spacing_and_case_do_not_change_a_shape() {
    let plain = shape("UPDATE t SET a = 1, b = 'x' WHERE c = $1");
    for same in [
        "update t set a=2.5,b='it''s'\r\n where c=$1",
        r"UPDATE t SET a = .5, b = E'\'' WHERE c = $1",
        "UPDATE t SET a = 1e-5, b = $q$ ' $q$ WHERE\u{a0}c = $1",
        "UPDATE t SET a = 7, b = 'x' /* /* */ ' */ WHERE c = $1",
        "\u{feff}-- don't\r\nUPDATE t SET a = -7, b = 'y' /* it's 5 */ WHERE c = $1",
    ] {
        assert_eq!(shape(same), plain, "{same}");
    }
}
