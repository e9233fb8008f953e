use crate::{SPINWIRE, json, watched};

#[test]
fn what_is_lacking_comes_with_a_remedy() {
    let mut info = watched("prlimit");
    info.args(["--memlock=65536", "--nofile=100", SPINWIRE, "info"]);
    let found = json(info.env("SPINWIRE_CHUNK", "1"));
    for (name, detail, remedy) in [
        ("memlock", "64 KiB", "ulimit -l"),
        ("descriptors", "100", "nofile"),
        ("configuration", "SPINWIRE_CHUNK", "correct"),
    ] {
        assert_eq!(found[name]["ok"], false);
        assert!(
            found[name]["detail"].as_str().unwrap().contains(detail),
            "{found}"
        );
        assert!(
            found[name]["remedy"].as_str().unwrap().contains(remedy),
            "{found}"
        );
    }
}

#[test]
fn the_route_table_follows_the_settings() {
    let mut info = watched(SPINWIRE);
    info.arg("info").env("SPINWIRE_TRANSPORTS", "tcp");
    let found = json(info.env("SPINWIRE_EAGER_LIMIT", "100"));
    let rows = found["routes"].as_array().unwrap().iter();
    let rows =
        rows.map(|row| format!("{} {} {}", row["transport"], row["route"], row["max_bytes"]));
    let sends = [
        r#""tcp" "eager-copy" 100"#,
        r#""tcp" "rendezvous-stream" null"#,
    ];
    assert_eq!(Vec::from_iter(rows.take(2)), sends);
}
